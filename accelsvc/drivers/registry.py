"""The installed drivers."""

import functools
from importlib import metadata

from stevedore import driver

from accelsvc.drivers.base import Driver

NAMESPACE = "accelsvc.drivers"
# Those that read sysfs, the one that knows most about a card first.
BUILT_IN = ("nvidia", "mdev", "pci")


def names() -> list[str]:
    return sorted(metadata.entry_points(group=NAMESPACE).names)


@functools.cache
def load(name: str) -> type[Driver]:
    """Raises whatever importing the driver does."""
    found: object = driver.DriverManager(NAMESPACE, name).driver
    if not (isinstance(found, type) and issubclass(found, Driver)):
        raise TypeError(f"{found!r} is not a subclass of accelsvc.drivers.base.Driver")
    return found
