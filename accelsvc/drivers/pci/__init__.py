"""Any PCI function, or the VFs of one."""

from accelsvc.drivers.pci.driver import PciDriver

__all__ = ["PciDriver"]
