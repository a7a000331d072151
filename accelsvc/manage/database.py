"""accelsvc-manage db"""

import argparse

from oslo_config import cfg

from accelsvc.db import hosts, reports, schema
from accelsvc.db.engine import Database, register_opts

__all__ = ["add_arguments", "register_opts", "run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=["sync", "restored", "version"],
        help="sync is safe to repeat; restored also withholds each host until its agent has reported",
    )


def run(conf: cfg.ConfigOpts, args: argparse.Namespace) -> int:
    db = Database(conf, admin=True)
    if args.action != "version":
        db.transact(schema.upgrade)
    if args.action == "restored":
        closed = [host for host in db.run(hosts.everyone) if not host.deleted]
        for host in closed:
            db.transact(reports.close_for_restore, host.id)
        print(f"Hosts that are withheld until their agents report: {len(closed)}.")
    print(f"The database is at revision {db.run(schema.revision) or 'none'}.")
    return 0
