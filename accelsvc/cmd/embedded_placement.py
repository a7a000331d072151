"""The real Placement service, on SQLite, inside this process. Its engine is global: one for each process."""

import threading
from collections.abc import Iterable
from pathlib import Path
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from oslo_config import cfg

from accelsvc.model.errors import ConfigError

TOKEN = "admin"


def application(database: Path) -> WSGIApplication:
    """Anyone who sends `TOKEN` is an admin, so serve it on loopback only."""
    try:
        from placement import conf as placement_conf
        from placement import db_api, deploy
    except ImportError:
        raise ConfigError("Placement is not installed: install accelsvc with the extra standalone") from None
    conf = cfg.ConfigOpts()
    placement_conf.register_opts(conf)
    conf.set_override("connection", f"sqlite:///{database}".replace("$", "$$"), "placement_database")
    conf.set_override("sync_on_startup", True, "placement_database")
    conf.set_override("auth_strategy", "noauth2", "api")
    conf([], project="placement", default_config_files=[], default_config_dirs=[], use_env=False)
    db_api.configure(conf)
    app, lock = deploy.loadapp(conf), threading.Lock()

    def one_at_a_time(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Its transactions begin as readers, and SQLite fails those that then write side by side."""
        environ.setdefault("HTTP_X_ROLES", "admin,service")
        with lock:
            return list(app(environ, start_response))

    return one_at_a_time
