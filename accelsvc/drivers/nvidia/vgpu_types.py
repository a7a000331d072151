"""How NVIDIA names its vGPU types, and where it states their sizes."""

import re
from collections.abc import Iterable

from accelsvc.drivers.kernel.sysfs import MdevType, Parent

VENDOR_ID = "10de"


class VgpuType(MdevType):
    @property
    def short_id(self) -> str:
        """`231` for `nvidia-231`."""
        return self.id.removeprefix("nvidia-")

    @property
    def short_name(self) -> str:
        """`T4-2Q` for `GRID T4-2Q`."""
        return self.name.removeprefix("GRID ").removeprefix("NVIDIA ")


class _VgpuParent(Parent):
    def read_type(self, type_id: str) -> VgpuType:
        description = self.type_attribute(type_id, "description")
        memory = re.search(r"\bframebuffer=(\d+)M", description)
        most = re.search(r"\bmax_instance=(\d+)", description)
        name = self.type_attribute(type_id, "name")
        return VgpuType(type_id, name, int(memory[1]) if memory else 0, int(most[1]) if most else 0)


def with_sizes(parents: Iterable[Parent]) -> list[Parent]:
    """The same parents, whose types are now vGPU types with their memory and limit."""
    return [_VgpuParent(parent.path, parent.name) for parent in parents]
