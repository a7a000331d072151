"""Noticing that hardware or a file has changed. What is missed here shows at the next timed report."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

LOG = logging.getLogger(__name__)
FILE_POLL = 0.25
# Seconds. A burst of events is passed on once: when it has been quiet this long, or has lasted that long.
_QUIET, _LONGEST_BURST = 0.1, 0.5
_SUBSYSTEMS = ("pci", "mdev", "module", "block", "nvme")
_LINK_AND_ADDRESS_EVENTS = 0x1 | 0x10 | 0x100  # RTMGRP_LINK, RTMGRP_IPV4_IFADDR and RTMGRP_IPV6_IFADDR


class FileWatch:
    """Polls, which also follows a file that is replaced, or whose directory or link is."""

    def __init__(self, path: Callable[[], str]) -> None:
        self._path = path
        self.reset()

    def reset(self) -> None:
        """The file is about to be read, so changes count from now."""
        self._told = self._last = self._signature()

    def changed(self) -> bool:
        """True once after each change, when the file has stood still since the call before."""
        before, self._last = self._last, self._signature()
        if self._last != before or self._last == self._told:
            return False
        self._told = self._last
        return True

    def _signature(self) -> object:
        try:
            status = os.stat(self._path())
        except OSError as error:
            return error.errno
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def follow_kernel(on_change: Callable[[], None], stopping: threading.Event) -> None:
    """Listens to the kernel rather than to udevd, which a container may not have. Returns once listening."""
    try:
        import pyudev

        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        monitor.start()
        routing = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        routing.bind((0, _LINK_AND_ADDRESS_EVENTS))
    except (ImportError, OSError) as error:
        LOG.warning("No hot-plug events, so changes show only at each report_interval: %s", error)
        return
    threading.Thread(target=_follow, args=(monitor, on_change, stopping), name="udev", daemon=True).start()
    threading.Thread(target=_follow_network, args=(routing, on_change, stopping), name="network", daemon=True).start()


def _follow_network(routing: socket.socket, on_change: Callable[[], None], stopping: threading.Event) -> None:
    """The host taking a NIC into use sends no uevent."""
    with routing:
        routing.setblocking(False)
        while not stopping.wait(_LONGEST_BURST):
            if _drain(routing):
                on_change()


def _drain(routing: socket.socket) -> bool:
    """Whether anything had arrived."""
    arrived = False
    while True:
        try:
            routing.recv(1)
        except BlockingIOError:
            return arrived
        except OSError:
            return True  # events were lost
        arrived = True


def _follow(monitor: Any, on_change: Callable[[], None], stopping: threading.Event) -> None:
    first = last = None
    while not stopping.is_set():
        if _next_event_matters(monitor, 1 if first is None else _QUIET):
            last = time.monotonic()
            first = first or last
        now = time.monotonic()
        if first and last and (now - last >= _QUIET or now - first >= _LONGEST_BURST):
            first = last = None
            on_change()


def _next_event_matters(monitor: Any, timeout: float) -> bool:
    try:
        event = monitor.poll(timeout)
        # A parent that is not on PCI has a subsystem of its own.
        return event is not None and (event.subsystem in _SUBSYSTEMS or "MDEV_STATE" in event.properties)
    except (OSError, ValueError):
        time.sleep(_QUIET)
        return True  # events were lost, or one was unreadable
