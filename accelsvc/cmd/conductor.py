"""accelsvc-conductor"""

import logging
import sys
import threading

import prometheus_client
from oslo_config import cfg

from accelsvc.clients import session
from accelsvc.clients.nova import Nova
from accelsvc.common import config, metrics, service
from accelsvc.conductor.service import Conductor
from accelsvc.db import engine, schema, stats
from accelsvc.rpc.transport import Bus

LOG = logging.getLogger(__name__)
RPC_THREADS = 8  # reports are short, and each thread holds a database connection


@service.command
def main() -> None:
    conf = config.new()
    engine.register_opts(conf)
    session.register_opts(conf)
    config.load(conf, sys.argv[1:])
    config.start_logging(conf)
    signals = service.Signals(conf)
    db, bus = engine.Database(conf), Bus(conf)
    nova = Nova(conf) if session.is_configured(conf, "nova") else None
    conductor = Conductor(conf, db, bus, nova)
    schema.require_current(db)
    if not nova:
        LOG.warning("[nova] auth_type is not set: Nova gets no events, and leaked ARQs are not released")
    _serve_metrics(conf, db)
    server = bus.conductor_server(conductor.intake, conductor.wake_conductor)
    conf.set_default("executor_thread_pool_size", RPC_THREADS)
    counting = metrics.Counts(db.retries).storing_loop(lambda amounts: db.transact(stats.add_counts, amounts))
    counting.start()
    conductor.start()
    # Placement is looked after even while the broker is down.
    threading.Thread(target=server.start, daemon=True).start()
    LOG.info("The conductor has started")
    signals.wait()
    stopping = threading.Thread(target=lambda: (server.stop(), server.wait()), daemon=True)
    stopping.start()
    conductor.stop()
    stopping.join(5)
    counting.stop(timeout=1, last_round=True)


def _serve_metrics(conf: cfg.ConfigOpts, db: engine.Database) -> None:
    options = conf.conductor
    if options.metrics_port is None:
        return
    registry = metrics.registry(lambda: db.run(stats.snapshot, options.host_down_after))
    try:
        prometheus_client.start_http_server(options.metrics_port, options.metrics_host_ip, registry)
    except OSError as error:
        raise config.error(conf, "conductor", "metrics_port", f"cannot listen: {error.strerror}") from None
