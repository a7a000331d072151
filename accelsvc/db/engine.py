"""Connections, transactions and retries."""

import logging
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from oslo_config import cfg
from oslo_db import exception as db_error
from oslo_db import options as db_options
from oslo_db.sqlalchemy import exc_filters

from accelsvc.common import config
from accelsvc.model.errors import Unavailable

LOG = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
if TYPE_CHECKING:
    Row = sa.Row[*tuple[Any, ...]]
else:
    Row = sa.Row  # SQLAlchemy 2.0 takes other type arguments

POOL_SIZE = 16
RETRY_SECONDS = 20
# A machine that loses power or its network closes no connection, so each side has to give up on the other.
IDLE_TRANSACTION_SECONDS = 15
SILENCE_SECONDS = 60  # longer than MySQL waits for a lock
_DOWN = (db_error.DBConnectionError, sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError)


class Stale(Exception):
    """What a transaction read has changed under it. It is run again."""


def register_opts(conf: cfg.ConfigOpts) -> None:
    conf.register_opts(db_options.database_opts, "database")
    conf.set_default("max_pool_size", POOL_SIZE, "database")


def chunks(items: Sequence[T], size: int = 2000) -> Iterator[Sequence[T]]:
    """Pieces short enough for an IN list."""
    return (items[start : start + size] for start in range(0, len(items), size))


class Database:
    """Runs query functions, whose first argument is a connection.

    oslo.db gives the options and turns each driver's errors into its own. The engine is made here, as
    oslo.db's adds a ping before and a rollback after every use: three round trips for one SELECT.
    """

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        if not conf.database.connection:
            raise config.error(conf, "database", "connection", "not set")
        try:
            self.engine = _engine(conf.database)
        except ImportError as error:
            cause = f"{error}; install accelsvc with the extra mysql or postgresql"
            raise config.error(conf, "database", "connection", cause) from None
        except (sa.exc.ArgumentError, ValueError):
            cause = "not a URL such as mysql+pymysql://user:password@host/accelsvc"
            raise config.error(conf, "database", "connection", cause) from None
        # SQLite cannot turn a reader into a writer while another writes, so take the lock first.
        self._begin = "BEGIN IMMEDIATE" if self.engine.name == "sqlite" else "BEGIN"

    def run(self, query: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """For reads, and for a single write that is safe to repeat: each statement stands alone."""
        return self._attempt(lambda conn: query(conn, *args, **kwargs), atomic=False)

    def transact(self, query: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """All of it or nothing. It may be called more than once."""
        return self._attempt(lambda conn: query(conn, *args, **kwargs), atomic=True)

    def close(self) -> None:
        self.engine.dispose()

    def _attempt(self, work: Callable[[sa.Connection], T], atomic: bool) -> T:
        deadline, pause, may_reconnect = time.monotonic() + RETRY_SECONDS, 0.002, True
        while True:
            try:
                with self.engine.connect() as conn:
                    if not atomic:
                        return work(conn)
                    conn.exec_driver_sql(self._begin)
                    try:
                        result = work(conn)
                        may_reconnect = False  # a COMMIT that gets no answer may have happened
                        conn.exec_driver_sql("COMMIT")
                    except BaseException:
                        _roll_back(conn)
                        raise
                    return result
            except (db_error.DBDeadlock, Stale) as error:
                if time.monotonic() > deadline:
                    raise Unavailable("the database is too busy; try again") from error
                time.sleep(random.uniform(0, pause))
                pause = min(2 * pause, 0.2)
            except (db_error.DBError, *_DOWN) as error:
                cause = getattr(error, "inner_exception", None)
                if not isinstance(error, _DOWN) and not isinstance(cause, _DOWN):
                    raise
                if not may_reconnect:
                    LOG.warning("Database: %s", getattr(cause or error, "orig", None) or type(error).__name__)
                    raise Unavailable("the database that [database] connection names is not answering") from error
                may_reconnect = False  # the pooled connection may just have outlived a restart


def _roll_back(conn: sa.Connection) -> None:
    try:
        conn.exec_driver_sql("ROLLBACK")
    except (db_error.DBError, sa.exc.SQLAlchemyError):
        conn.invalidate()


def _engine(options: Any) -> sa.Engine:
    url = sa.make_url(options.connection)
    if options.connection_parameters:
        url = url.update_query_string(options.connection_parameters, append=True)
    backend = url.get_backend_name()
    arguments: dict[str, Any] = {"connect_timeout": int(str(url.query.get("connect_timeout", 10)))}
    if backend == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise ValueError("each connection would have a database of its own")
        arguments = {"timeout": RETRY_SECONDS}
    elif backend == "postgresql":
        # SQLAlchemy's default driver differs between its releases.
        url = url.set(drivername="postgresql+psycopg2") if url.drivername == backend else url
        arguments["client_encoding"] = "utf8"
        limits = {"keepalives_idle": 10, "keepalives_interval": 10, "tcp_user_timeout": 1000 * SILENCE_SECONDS}
        arguments |= {name: value for name, value in limits.items() if name not in url.query}
    else:
        url = url.set(drivername="mysql+pymysql") if url.drivername == backend else url
        url = url.update_query_dict({"charset": "utf8mb4"})  # MySQL's "utf8" cannot carry all text
        arguments["read_timeout"] = int(str(url.query.get("read_timeout", SILENCE_SECONDS)))
    engine = sa.create_engine(
        url,
        connect_args=arguments,
        isolation_level="AUTOCOMMIT",
        skip_autocommit_rollback=True,
        pool_reset_on_return=None,
        pool_use_lifo=True,
        pool_size=options.max_pool_size,
        max_overflow=options.max_overflow,
        pool_timeout=options.pool_timeout or 30,
        pool_recycle=options.connection_recycle_time,
        hide_parameters=True,
    )
    sa.event.listen(engine, "handle_error", exc_filters.handler, retval=True)
    sa.event.listen(engine, "connect", lambda connection, _: _set_up(connection.cursor(), backend, options))
    return engine


def _set_up(cursor: Any, backend: str, options: Any) -> None:
    """READ COMMITTED everywhere: after a row is locked, a read must see what its last holder wrote."""
    if backend == "sqlite":
        cursor.execute("PRAGMA foreign_keys = ON")
        cursor.execute("PRAGMA journal_mode = WAL")
    elif backend == "postgresql":
        cursor.execute("SET default_transaction_isolation = 'read committed'")
        cursor.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_SECONDS}s'")
    else:
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        cursor.execute("SET SESSION sql_mode = %s", [options.mysql_sql_mode])
        # Only MariaDB has this, and only it runs what is in such a comment.
        cursor.execute(f"SET autocommit = 1 /*M!100300 , idle_transaction_timeout = {IDLE_TRANSACTION_SECONDS} */")
        cursor.execute("SHOW VARIABLES LIKE 'wsrep_on'")
        if (cursor.fetchone() or ("", "OFF"))[1] == "ON":
            # On Galera, wait for what other nodes have committed before any read or write.
            cursor.execute("SET SESSION wsrep_sync_wait = %s", [(options.mysql_wsrep_sync_wait or 0) | 7])
    cursor.close()
