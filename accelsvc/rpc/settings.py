"""The options of oslo.messaging, for a service whose configuration is not oslo.config's global one."""

import os
import tempfile

import oslo_messaging as messaging
from oslo_concurrency import opts as concurrency_opts
from oslo_config import cfg
from oslo_messaging import opts as messaging_opts
from oslo_messaging._metrics.client import oslo_messaging_metrics

from accelsvc.common import config

EXCHANGE = "accelsvc"


def apply(conf: cfg.ConfigOpts) -> None:
    """Register them all, and copy to the global configuration the few that the library reads only there."""
    messaging.set_transport_defaults(EXCHANGE)
    # oslo.messaging 18.2, which OpenStack's constraints pin, reads these at every call but lists them nowhere public.
    conf.register_opts(oslo_messaging_metrics, "oslo_messaging_metrics")
    for section, opts in messaging_opts.list_opts():
        conf.register_opts(opts, section)
        for opt in opts:
            if opt.dest == "rpc_ping_enabled":
                _copy_to_global(conf, opt, section)
    if conf.oslo_messaging_rabbit.use_queue_manager:  # it takes a lock to number its queues
        for section, opts in concurrency_opts.list_opts():
            conf.register_opts(opts, section)
            for opt in opts:
                _copy_to_global(conf, opt, section)
        _check_lock_path(conf)


def _copy_to_global(conf: cfg.ConfigOpts, opt: cfg.Opt, section: str | None) -> None:
    cfg.CONF.register_opt(opt, section)
    cfg.CONF.set_override(opt.dest, config.value(conf, section or "DEFAULT", opt.dest), section)


def _check_lock_path(conf: cfg.ConfigOpts) -> None:
    folder = conf.oslo_concurrency.lock_path
    if conf.oslo_concurrency.disable_process_locking:
        return
    if not folder:
        raise config.error(conf, "oslo_concurrency", "lock_path", "not set, and use_queue_manager needs it")
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise config.error(
            conf, "oslo_concurrency", "lock_path", f"cannot write to {folder}: {error.strerror}"
        ) from None
