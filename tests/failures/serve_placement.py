"""serve_placement.py DATABASE PORT: the real Placement, in a process that can be killed."""

import signal
import sys
from pathlib import Path

from accelsvc.api.server import Server
from accelsvc.cmd import embedded_placement

if __name__ == "__main__":
    Server(embedded_placement.application(Path(sys.argv[1])), "127.0.0.1", int(sys.argv[2])).start()
    signal.pause()
