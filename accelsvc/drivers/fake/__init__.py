"""A device that needs no hardware, as Cyborg's tempest plugin expects it. Nova attaches nothing for it."""

from accelsvc.drivers.fake.driver import DEVICE, FakeDriver

__all__ = ["DEVICE", "FakeDriver"]
