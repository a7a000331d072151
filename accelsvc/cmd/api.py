"""accelsvc-api"""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from wsgiref.types import WSGIApplication

from oslo_config import cfg

from accelsvc.api import app, server
from accelsvc.common import config, service
from accelsvc.db import schema
from accelsvc.db.engine import Database
from accelsvc.rpc.transport import Bus

LOG = logging.getLogger(__name__)


def configure(argv: Sequence[str]) -> cfg.ConfigOpts:
    conf = config.new()
    app.register_opts(conf)
    config.load(conf, argv)
    config.start_logging(conf)
    db = Database(conf)
    schema.require_current(db)
    db.close()
    return conf


def build(conf: cfg.ConfigOpts) -> tuple[app.Api, WSGIApplication]:
    """Starts no thread and opens no connection."""
    api = app.Api(conf, Database(conf), Bus(conf))
    return api, api.behind_keystone()


@service.command
def main() -> None:
    conf = configure(sys.argv[1:])
    api, application = build(conf)
    try:
        server.probe(conf.api.host_ip, conf.api.port)
    except OSError as error:
        raise config.error(conf, "api", "port", f"cannot listen on {conf.api.host_ip}: {error.strerror}") from None
    gc.freeze()  # so that the workers keep sharing the pages of what is loaded
    signals, fork = service.Signals(conf, also=[signal.SIGCHLD]), multiprocessing.get_context("fork")
    workers: list[multiprocessing.process.BaseProcess] = []

    def top_up() -> None:
        workers[:] = [worker for worker in workers if worker.is_alive()]
        while len(workers) < conf.api.workers:
            workers.append(fork.Process(target=_work, args=(conf, api, application)))
            workers[-1].start()

    def tell_workers(number: int) -> None:
        for worker in workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    def replace_dead() -> None:
        time.sleep(1)  # one that cannot start must not be restarted flat out
        top_up()

    top_up()
    LOG.info("The API is starting on %s, port %d", conf.api.host_ip, conf.api.port)
    signals.wait(on_reload=lambda: tell_workers(signal.SIGHUP), on_other=replace_dead)
    tell_workers(signal.SIGTERM)
    for worker in workers:
        worker.join()


@service.command
def _work(conf: cfg.ConfigOpts, api: app.Api, application: WSGIApplication) -> None:
    signals = service.Signals(conf)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    listener = server.Server(application, conf.api.host_ip, conf.api.port, shared_port=True)
    api.start()
    listener.start()
    signals.wait()
    listener.stop()
    api.stop()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
