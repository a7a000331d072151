"""The installed drivers."""

import functools
from importlib import metadata

from stevedore import driver

from accelsvc.drivers.base import Driver

NAMESPACE = "accelsvc.drivers"


def names() -> list[str]:
    return sorted(metadata.entry_points(group=NAMESPACE).names)


@functools.cache
def load(name: str) -> type[Driver]:
    """Raises whatever importing the driver does."""
    found: object = driver.DriverManager(NAMESPACE, name).driver
    if not (isinstance(found, type) and issubclass(found, Driver)):
        raise TypeError(f"{found!r} is not a subclass of accelsvc.drivers.base.Driver")
    return found


def find(name: str) -> type[Driver] | None:
    """None if it is not installed or does not load. A scan reports why, so that it hides no other driver."""
    try:
        return load(name)
    except Exception:
        return None


def most_specific_first() -> list[str]:
    return sorted(names(), key=lambda name: -(find(name) or Driver).specificity)
