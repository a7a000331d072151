"""Whether the host uses a network interface, which is named by its directory in sysfs."""

import socket
from os.path import basename

from accelsvc.drivers.kernel.sysfs import link_name, listing, optional

_IFF_UP = 1


def addresses() -> dict[str, list[str]]:
    """The IP addresses of every interface in this process's network namespace."""
    import psutil  # slow to import, and only needed where a rule selects a NIC

    found: dict[str, list[str]] = {}
    for label, entries in psutil.net_if_addrs().items():
        ours = [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        found.setdefault(label.partition(":")[0], []).extend(ours)
    return found


def visible_use(interface: str, may_be_up: bool = False) -> str | None:
    """One that is up can carry traffic without an address, as for PPPoE, FCoE or unnumbered BGP."""
    name = basename(interface)
    uppers = (entry.removeprefix("upper_") for entry in listing(interface) if entry.startswith("upper_"))
    if upper := link_name(f"{interface}/master") or next(uppers, None):
        return f"{name} is a part of {upper}"
    if may_be_up:
        return None
    if optional(f"{interface}/operstate") == "up" or int(optional(f"{interface}/flags") or "0", 16) & _IFF_UP:
        return f"{name} is up"
    return None
