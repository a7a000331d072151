"""The options, for oslo-config-generator."""

from keystoneauth1 import loading
from oslo_config import cfg

from accelsvc.clients import session
from accelsvc.common import options


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    login = sorted(loading.get_auth_plugin_conf_options("password"), key=lambda opt: opt.name)
    return [*options.SECTIONS.items(), *((name, [*session.options(name), *login]) for name in session.SERVICE_TYPES)]
