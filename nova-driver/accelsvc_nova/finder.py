"""Makes driver.py importable as nova.virt.accelsvc, since Nova loads drivers only from under nova.virt.

A file installed into nova/virt would be missed by an editable Nova, and could even hide it. Instead accelsvc_nova.pth
calls `install` whenever Python starts in this environment, so this module must stay quick to import.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "nova.virt.accelsvc":
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.path.join(os.path.dirname(__file__), "driver.py"))


def install() -> None:
    sys.meta_path.append(_Finder())
