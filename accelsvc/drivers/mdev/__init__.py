"""Any mdev parent, on PCI or not."""

from accelsvc.drivers.mdev.driver import MdevDriver

__all__ = ["MdevDriver"]
