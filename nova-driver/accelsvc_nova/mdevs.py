"""Creating the mdev that a handle names.

It is made through sysfs, as libvirt does not know every parent. It is never defined: a definition would bring it back
at each boot, also after its release, and nova-compute does not start while one definition cannot be started.
"""

from pathlib import Path

import nova.privsep.path
from nova import exception
from oslo_log import log

from accelsvc_nova.arqs import Arq
from accelsvc_nova.errors import DeviceUnavailable, ParentMissing

LOG = log.getLogger(__name__)


def ensure(sysfs: Path, arq: Arq) -> None:
    """Return only if the mdev exists, with the handle's type and parent."""
    # A handle that Cyborg made has only the parent's PCI address.
    parent, asked_type = arq.info.get("parent") or arq.address, arq.info["asked_type"]
    name = f"the mediated device of accelerator request {arq.uuid}"
    type_directory = sysfs / f"class/mdev_bus/{parent}/mdev_supported_types/{asked_type}"
    mdev = sysfs / "bus/mdev/devices" / arq.handle_uuid
    if not type_directory.is_dir():
        LOG.warning("Cannot create mdev %s, as there is no %s", arq.handle_uuid, type_directory)
        raise ParentMissing(f"the parent of {name} is missing, or does not offer {asked_type}")
    if not mdev.exists():
        try:
            nova.privsep.path.writefile(str(type_directory / "create"), "w", arq.handle_uuid)
        except (OSError, exception.FileNotFound) as error:
            LOG.error("Could not create mdev %s in %s: %s", arq.handle_uuid, type_directory, error)
            raise DeviceUnavailable(f"the kernel refused to create {name}") from None
    # The link leads into the parent's directory, so it tells the parent as well as the type.
    if (found := (mdev / "mdev_type").resolve()) != type_directory.resolve():
        LOG.error("mdev %s belongs to %s, not to %s", arq.handle_uuid, found, type_directory)
        raise DeviceUnavailable(f"{name} exists with another type or parent")
