"""Removing one of our providers without breaking nova-compute.

It caches its provider tree, for five minutes by default, and fails every claim on the host while a provider
in that cache does not exist. So ours first leaves the tree, empty, and is deleted only much later.
"""

import re

from oslo_config import cfg

from accelsvc.clients.placement import Placement
from accelsvc.common import clock
from accelsvc.model.placement import Provider

TRAIT = "CUSTOM_ACCEL_RETIRED"
# The name holds the time, so nothing else has to remember these providers.
_PREFIX, _TIME = "accelsvc_retired_", "%Y%m%dT%H%M%S"
_NAME = re.compile(rf"{_PREFIX}(\d{{8}}T\d{{6}})_.*")


def retire(placement: Placement, uuid: str, provider: Provider) -> None:
    """Raises `Refused` if it has changed since it was read, as it has if it gained an allocation."""
    provider = placement.set_inventories(uuid, provider, {})
    placement.set_traits(uuid, provider, provider.traits | {TRAIT})
    placement.move(uuid, f"{_PREFIX}{clock.now():{_TIME}}_{uuid}", None)


def delete_retired(conf: cfg.ConfigOpts, placement: Placement) -> None:
    due = f"{clock.after(-conf.conductor.forget_after):{_TIME}}"
    for node in placement.providers(required=TRAIT) if placement.knows("traits", TRAIT) else ():
        if (name := _NAME.fullmatch(node.name)) and name[1] < due:
            placement.delete(node.uuid)
