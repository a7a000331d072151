"""Whether Placement would schedule a profile now, and if not, what is in the way."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from accelsvc.clients.placement import Placement
from accelsvc.clients.session import Refused
from accelsvc.model import profiles
from accelsvc.model.errors import Unavailable
from accelsvc.model.profiles import Group

LOG = logging.getLogger(__name__)
_AS_NOVA_ASKS = {"root_required": "COMPUTE_ACCELERATORS,!COMPUTE_STATUS_DISABLED"}


@dataclass(frozen=True, slots=True)
class Availability:
    """It leaves out CPU, memory and Nova's filters. The reason names no host, so members may see it."""

    state: Literal["available", "unavailable", "unknown"]
    reason: str | None = None


def check(placement: Placement, groups: Sequence[Group]) -> Availability:
    asked = [profiles.for_scheduling(group) for group in groups]
    try:
        obstacle = _obstacle(placement, asked)
    except Unavailable as error:
        LOG.warning("Availability of a profile: %s", error)
        return Availability("unknown", "Placement did not answer the question")
    return Availability("unavailable", obstacle) if obstacle else Availability("available")


def _obstacle(placement: Placement, groups: list[Group]) -> str | None:
    distinct = [(index, group) for index, group in enumerate(groups) if group not in groups[:index]]
    # Each alone first: Placement's work grows with the product of the groups' candidates.
    for index, group in distinct:
        if cause := _group_obstacle(placement, group):
            return f"group {index}: {cause}"
    if len(groups) > 1 and not _fits(placement, groups):
        return "each group fits somewhere, but no one host has room for all of them"
    return None


def _group_obstacle(placement: Placement, group: Group) -> str | None:
    amounts = {key: value for key, value in group.items() if key.startswith("resources:")}
    traits = {key: value for key, value in group.items() if key.startswith("trait:")}
    try:
        if _fits(placement, [group]):
            return None
    except Refused as error:
        for key in [*amounts, *traits] if error.http_status == 400 else ():
            kind, _, name = key.partition(":")
            if not placement.knows("traits" if kind == "trait" else "resource_classes", name):
                return f"no device has had the {'trait' if kind == 'trait' else 'class'} {name}"
        raise
    if _fits(placement, [group], on_any_root=True):
        return "it fits only on hosts whose compute service is disabled or lacks COMPUTE_ACCELERATORS"
    wanted = ", ".join(f"{name}={amount}" for name, amount in profiles.resources(group).items())
    narrowed = dict(amounts)
    if not _fits(placement, [narrowed], on_any_root=True):
        return f"no provider has {wanted} free"
    for key, value in traits.items():
        narrowed[key] = value
        if not _fits(placement, [narrowed], on_any_root=True):
            relation = "has" if value == "required" else "is without"
            return f"no provider with {wanted} free {relation} the trait {key.removeprefix('trait:')}"
    return "its room was taken a moment ago"


def _fits(placement: Placement, groups: Sequence[Group], on_any_root: bool = False) -> bool:
    query = {"group_policy": "none"} | ({} if on_any_root else _AS_NOVA_ASKS)
    for index, group in enumerate(groups):
        query[f"resources_{index}"] = ",".join(f"{name}:{n}" for name, n in profiles.resources(group).items())
        traits = profiles.traits(group, "required") + [f"!{name}" for name in profiles.traits(group, "forbidden")]
        if traits:
            query[f"required_{index}"] = ",".join(traits)
    return placement.has_candidates(query)
