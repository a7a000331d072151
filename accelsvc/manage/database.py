"""accelsvc-manage db"""

import argparse

from oslo_config import cfg

from accelsvc.db import schema
from accelsvc.db.engine import Database, register_opts

__all__ = ["add_arguments", "register_opts", "run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["sync", "version"], help="sync is safe to repeat")


def run(conf: cfg.ConfigOpts, args: argparse.Namespace) -> int:
    db = Database(conf, admin=True)
    if args.action == "sync":
        db.transact(schema.upgrade)
    print(f"The database is at revision {db.run(schema.revision) or 'none'}.")
    return 0
