"""The one write to NVIDIA's sysfs files, which runs as root and trusts no argument."""

from accelsvc.drivers.privileged import context
from accelsvc.model import pci


@context.entrypoint
def set_vgpu_type(address: str, number: int) -> None:
    if not pci.is_address(address):
        raise ValueError(f"refusing the address {address!r}")
    with open(f"/sys/bus/pci/devices/{address}/nvidia/current_vgpu_type", "w") as file:
        file.write(f"{number:d}")
