"""Notices soon when a host's nova-compute no longer runs accelsvc's driver.

The stock driver would start servers there without some of their devices, so this cannot wait for a verification.
"""

from accelsvc.clients.placement import Placement
from accelsvc.db import worklist
from accelsvc.db.engine import Database
from accelsvc.model import names

INTERVAL = 10  # about as long as nova-compute takes to restart


def check(db: Database, placement: Placement) -> None:
    """One call to Placement for the whole cloud, and none if no host depends on the driver."""
    if expected := db.run(worklist.roots_with_our_driver):
        found = {node.uuid for node in placement.providers(required=names.NOVA_DRIVER_TRAIT)}
        for root_uuid in expected.keys() - found:
            db.run(worklist.doubt_root_traits, expected[root_uuid])
