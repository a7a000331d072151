"""A small model-built host, for trying accelsvc without hardware."""

from importlib import resources
from os import PathLike
from pathlib import Path

from accelsvc.sample.tree import Tree


def unpack(directory: str | PathLike[str]) -> None:
    """Write `<directory>/sys` and `<directory>/devices.yaml`, each unless it is there already."""
    directory = Path(directory)
    if not (directory / "sys").exists():
        tree = Tree(directory / "sys")
        tree.mtty()
        tree.mdpy()
        tree.t4("0000:3b:00.0", numa_node=0)
        tree.t4("0000:af:00.0", numa_node=1)
        tree.function("0000:5e:00.0", "10ee", "5004", "120000", driver="vfio-pci")
    if not (rules := directory / "devices.yaml").exists():
        rules.write_bytes((resources.files(__name__) / "devices.yaml").read_bytes())
