"""The API for a WSGI server, as `accelsvc.wsgi:application`. Load it in each worker, after the fork."""

import os
from pathlib import Path
from wsgiref.types import WSGIApplication

from accelsvc.api import app
from accelsvc.cmd import api
from accelsvc.common import config


def _threads() -> int:
    """The server's threads in this process, of which waiting requests get only a share."""
    try:
        import uwsgi  # which exists only inside uWSGI
    except ImportError:
        return app.ASSUMED_THREADS
    return int(uwsgi.cores)


def _load() -> WSGIApplication:
    folder = Path(os.environ.get("OS_ACCELSVC_CONFIG_DIR", "/etc/accelsvc"))
    more = ["--config-dir", str(folder / "accelsvc.conf.d")] if (folder / "accelsvc.conf.d").is_dir() else []
    conf = api.configure(["--config-file", str(folder / "accelsvc.conf"), *more])
    config.start_logging(conf)
    api.check_schema(conf)
    return api.start(conf, _threads())


application = _load()
