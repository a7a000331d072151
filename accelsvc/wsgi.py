"""The API for a WSGI server, as `accelsvc.wsgi:application`. Load it in each worker, after the fork."""

import atexit
import os
from pathlib import Path
from wsgiref.types import WSGIApplication

from accelsvc.cmd import api


def _load() -> WSGIApplication:
    folder = Path(os.environ.get("OS_ACCELSVC_CONFIG_DIR", "/etc/accelsvc"))
    more = ["--config-dir", str(folder / "accelsvc.conf.d")] if (folder / "accelsvc.conf.d").is_dir() else []
    service, app = api.build(api.configure(["--config-file", str(folder / "accelsvc.conf"), *more]))
    service.start()
    atexit.register(service.stop)
    return app


application = _load()
