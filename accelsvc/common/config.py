"""Reading accelsvc.conf, and refusing a bad one before anything runs on it."""

import difflib
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg, iniparser
from oslo_log import log

import accelsvc
from accelsvc.common import options
from accelsvc.model.errors import ConfigError

LOG = logging.getLogger(__name__)
QUIET = [
    "alembic=WARN",
    "oslo_messaging=WARN",
    "oslo.messaging=WARN",
    "oslo.privsep=WARN",
    "placement=WARN",
    "oslo_db=WARN",
]


def _parse_file(parser: cfg.ConfigParser) -> None:
    """oslo.config's own would read a byte order mark as part of the first line."""
    try:
        lines = Path(parser.filename).read_text(encoding="utf-8-sig").splitlines()
    except (UnicodeDecodeError, IsADirectoryError):
        raise ConfigError(f"{parser.filename}: not a UTF-8 text file") from None
    try:
        iniparser.BaseParser.parse(parser, lines)
    except iniparser.ParseError as error:
        # Not the line itself, which may hold a password.
        raise ConfigError(f"{parser.filename}: line {error.lineno}: {error.msg}") from None


cfg.ConfigParser.parse = _parse_file  # type: ignore[method-assign,assignment]


def new() -> cfg.ConfigOpts:
    """Our options and those of logging. Register any others, then call `load`."""
    conf = cfg.ConfigOpts()
    log.register_options(conf)
    for section, opts in options.SECTIONS.items():
        conf.register_opts(opts, group=None if section == "DEFAULT" else section)
    return conf


def load(conf: cfg.ConfigOpts, argv: Sequence[str], files: list[str] | None = None) -> cfg.ConfigOpts:
    try:
        conf(list(argv), project="accelsvc", version=accelsvc.__version__, default_config_files=files)
    except cfg.Error as error:
        raise ConfigError(str(error)) from None
    _check_names(conf)
    check_values(conf)
    _check_not_empty(conf)
    return conf


def start_logging(conf: cfg.ConfigOpts) -> None:
    conf.set_default("default_log_levels", log.get_default_log_levels() + QUIET)
    try:
        log.setup(conf, "accelsvc", fix_eventlet=False)
    except (OSError, log.LogConfigError) as cause:
        raise error(conf, "DEFAULT", "log_file, log_dir or log_config_append", str(cause)) from None


def reload(conf: cfg.ConfigOpts) -> None:
    """Reread the mutable options, unless the files have gone bad."""
    try:
        load(new(), [], _files(conf))
        conf.mutate_config_files()
    except (ConfigError, cfg.Error) as cause:
        LOG.error("Keeping the old options: %s", cause)


def error(conf: cfg.ConfigOpts, section: str, option: str, cause: str) -> ConfigError:
    files = _files(conf)
    setting = [name for name in files if option in _sections(name).get(section.lower(), ())]
    return ConfigError(f"{', '.join(setting[-1:] or files) or 'accelsvc.conf'}: [{section}] {option}: {cause}")


def check_values(conf: cfg.ConfigOpts) -> None:
    """oslo.config converts a value only when it is first read, which may be in the middle of the night."""
    for name in list(conf):
        value = _checked(conf, conf, "DEFAULT", name)
        if isinstance(value, cfg.ConfigOpts.GroupAttr):
            for option in list(value):
                _checked(conf, value, name, option)


def _check_not_empty(conf: cfg.ConfigOpts) -> None:
    """oslo.config reads `port =` as None, not as the default."""
    for section, opts in options.SECTIONS.items():
        for opt in opts:
            if opt.default is not None and (conf if section == "DEFAULT" else conf[section])[opt.dest] in (None, ""):
                raise error(conf, section, opt.dest, "is empty; give a value, or remove the line for the default")


def _checked(conf: cfg.ConfigOpts, group: object, section: str, option: str) -> object:
    try:
        value = getattr(group, option)
    except (cfg.Error, ValueError) as cause:
        text = str(cause).rpartition(" is not valid: ")[2]
        if "no such" in text:  # and it would go on to show a piece of the value, which may be a password
            text = "a $ refers to another option; write $$ for the character itself"
        raise error(conf, section, option, text) from None
    if isinstance(value, float) and not math.isfinite(value):
        raise error(conf, section, option, "must be a finite number")
    return value


def _check_names(conf: cfg.ConfigOpts) -> None:
    """A misspelt option in one of our sections would silently leave its default in force."""
    homes = {opt.dest: section for section, opts in options.SECTIONS.items() for opt in opts}
    ours = options.SECTIONS.keys() - {"DEFAULT"}
    for name in _files(conf):
        for section, keys in _sections(name).items():
            if section not in ours and (near := difflib.get_close_matches(section, ours, 1, 0.8)):
                raise ConfigError(f"{name}: [{section}]: unknown section; did you mean [{near[0]}]?")
            for key in keys:
                strayed = section == "default" and homes.get(key, "DEFAULT") != "DEFAULT"
                if strayed or (section in ours and homes.get(key) != section):
                    near = difflib.get_close_matches(key.lower(), homes, 1)
                    hint = f"; did you mean [{homes[near[0]]}] {near[0]}?" if near else ""
                    shown = "DEFAULT" if strayed else section
                    raise ConfigError(f"{name}: [{shown}] {key}: unknown option{hint}")


def _files(conf: cfg.ConfigOpts) -> list[str]:
    in_folders = (str(path) for folder in conf.config_dirs for path in sorted(Path(folder).glob("*.conf")))
    return [str(Path(name).expanduser()) for name in (*conf.config_file, *in_folders)]


def _sections(filename: str) -> dict[str, list[str]]:
    found: dict[str, dict[str, list[str]]] = {}
    _parse_file(cfg.ConfigParser(filename, found))
    return {section.lower(): list(keys) for section, keys in found.items()}
