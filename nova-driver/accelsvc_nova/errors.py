"""Why a guest is not started.

Nova shows a server's owner the first 255 characters of these messages, so they are short and name no host or address.
"""

from nova import exception


class DeviceUnavailable(exception.NovaException):  # type: ignore[misc]
    msg_fmt = "The server would lack an accelerator: %(reason)s."

    def __init__(self, reason: str) -> None:
        super().__init__(reason=reason)


class NotReady(DeviceUnavailable):
    """A cause that may pass by itself while a host or a cloud is starting."""


class ParentMissing(NotReady):
    """An mdev's parent is still being set up, or is gone for good."""
