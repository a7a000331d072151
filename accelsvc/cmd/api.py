"""accelsvc-api"""

import atexit
import gc
import logging
import sys
from collections.abc import Sequence
from functools import partial
from wsgiref.types import WSGIApplication

from oslo_config import cfg

from accelsvc.api import app, workers
from accelsvc.common import config, service
from accelsvc.db import schema
from accelsvc.db.engine import Database
from accelsvc.rpc.transport import Bus

LOG = logging.getLogger(__name__)


@service.command
def main() -> None:
    conf = configure(sys.argv[1:])
    server = workers.Workers(conf)
    config.start_logging(conf)
    # Only here: a worker that is replaced while the database is down must still start.
    check_schema(conf)
    app.Api(conf, Database(conf), Bus(conf)).behind_keystone()  # so that a bad option is reported once, in one line
    LOG.info("The API is starting on %s, port %d", conf.api.host_ip, conf.api.port)
    server.serve(partial(_load_worker, sys.argv[1:]))


def configure(argv: Sequence[str]) -> cfg.ConfigOpts:
    conf = config.new()
    app.register_opts(conf)
    return config.load(conf, argv)


def check_schema(conf: cfg.ConfigOpts) -> None:
    db = Database(conf)
    schema.require_current(db)
    db.close()


def start(conf: cfg.ConfigOpts, threads: int) -> WSGIApplication:
    """The application of one worker process. Its background threads run until the process exits."""
    api = app.Api(conf, Database(conf), Bus(conf), threads)
    application = api.behind_keystone()
    api.start()
    atexit.register(api.stop)
    return application


def _load_worker(argv: Sequence[str]) -> tuple[cfg.ConfigOpts, WSGIApplication]:
    gc.set_threshold(service.GC_THRESHOLD)
    conf = configure(argv)
    config.start_logging(conf)
    return conf, start(conf, workers.THREADS)
