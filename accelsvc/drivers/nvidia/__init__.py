"""NVIDIA cards: whole, or as vGPUs in whichever of the three layouts a card shows."""

from accelsvc.drivers.nvidia.driver import NvidiaDriver
from accelsvc.drivers.nvidia.vgpu_types import VENDOR_ID

__all__ = ["VENDOR_ID", "NvidiaDriver"]
