"""Removing a released mdev. Nova creates and defines it, and never undoes either."""

import os
import time

from accelsvc.drivers.base import OPEN, NotClean
from accelsvc.drivers.kernel import definitions
from accelsvc.drivers.kernel.sysfs import Sysfs, link_name, listing


def remove(sysfs: Sysfs, parent: str, uuid: str, grace: float = 0) -> None:
    """Raises `NotClean` unless the mdev and its definition are both gone, whatever mdevctl has answered.

    `grace` is the seconds to wait between seeing the mdev closed and stopping it.
    """
    sysfs.require()
    if not sysfs.is_live:
        if _directory(sysfs, parent, uuid):
            raise NotClean(f"mdev {uuid} still exists, and nothing is removed outside /sys")
        return
    visible = definitions.are_visible()
    if definitions.exists(uuid) or _directory(sysfs, parent, uuid):
        _undefine_and_stop(sysfs, parent, uuid, grace)
    if not visible:
        raise NotClean(f"libvirt's mdev definitions are out of sight; mount {definitions.DIRECTORY} into the container")


def _undefine_and_stop(sysfs: Sysfs, parent: str, uuid: str, grace: float) -> None:
    from accelsvc.drivers import privileged  # slow to import, and most hosts never need it

    # The definition goes first, or the mdev could be started again.
    if definitions.exists(uuid):
        answer = privileged.run(privileged.mdevctl, "undefine", uuid)
        if definitions.exists(uuid):
            raise NotClean(f"mdevctl did not undefine {uuid}: {answer}")
    if not (directory := _directory(sysfs, parent, uuid)):
        return
    if not os.path.exists(f"{directory}/remove"):
        raise NotClean(f"the kernel has not finished removing mdev {uuid}; a guest may have it open")
    # Stopping an open mdev would ask its guest to unplug it.
    if privileged.run(privileged.is_group_open, link_name(f"{directory}/iommu_group")):
        raise NotClean(OPEN)
    time.sleep(grace)
    answer = privileged.run(privileged.mdevctl, "stop", uuid)
    if _directory(sysfs, parent, uuid):
        raise NotClean(f"mdevctl did not stop {uuid}: {answer}")


def _directory(sysfs: Sysfs, parent: str, uuid: str) -> str | None:
    # A parent that is being unregistered has left class/mdev_bus, though an open mdev of it lives on.
    virtual = f"{sysfs.root}/devices/virtual"
    homes = [sysfs.parent(parent).path, *(f"{virtual}/{name}/{parent}" for name in listing(virtual))]
    return next((f"{home}/{uuid}" for home in homes if uuid in listing(home)), None)
