"""Reading Cyborg's database, of any release since Train. Nothing here writes to it."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from accelsvc.db.engine import Row
from accelsvc.model.errors import ConfigError, Unavailable

ARQS = "extended_accelerator_requests"
_COLUMNS = {
    "devices": "type vendor model std_board_info hostname status device_state",
    "controlpath_ids": "device_id cpid_info",
    "deployables": "device_id name num_accelerators rp_uuid driver_name",
    "attributes": "deployable_id key value",
    "attach_handles": "deployable_id in_use attach_type attach_info",
    "device_profiles": "name description profile_json",
    ARQS: "state project_id device_profile_id device_profile_group_id hostname instance_uuid attach_handle_id",
}
_ADDED_LATER = {"status", "device_state", "description"}  # read as NULL where they are missing
_DRIVERS = {"mysql": "mysql+pymysql", "postgresql": "postgresql+psycopg2"}
_SNAPSHOT = {
    "sqlite": "BEGIN",
    "postgresql": "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "mysql": "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
}


@dataclass(frozen=True, slots=True)
class Source:
    """Cyborg's rows, oldest first. A dictionary is by the id of the row that they belong to."""

    devices: list[Row]
    paths: dict[int, list[Row]]
    deployables: dict[int, list[Row]]
    attributes: dict[int, list[Row]]
    handles: dict[int, list[Row]]
    profiles: list[Row]
    arqs: list[Row]


def read(connection: str, progress: Callable[[str], None]) -> Source:
    url = _url(connection)
    try:
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as conn:
            conn.exec_driver_sql(_SNAPSHOT.get(engine.name, _SNAPSHOT["mysql"]))
            rows = {}
            for table, select in _selects(conn).items():
                rows[table] = list(conn.execute(select))
                progress(f"Read {len(rows[table])} rows of {table}")
    except ImportError as error:
        raise ConfigError(f"--connection: {error}; install accelsvc with the extra mysql or postgresql") from None
    except (sa.exc.SQLAlchemyError, TypeError, ValueError) as error:
        cause = " ".join(str(getattr(error, "orig", error)).split())
        for secret in filter(None, (url.password, *url.normalized_query.get("password", ()))):
            cause = cause.replace(secret, "***")
        raise Unavailable(f"Cyborg's database cannot be read: {cause}") from None
    return Source(
        rows["devices"],
        _by(rows["controlpath_ids"], "device_id"),
        _by(rows["deployables"], "device_id"),
        _by(rows["attributes"], "deployable_id"),
        _by(rows["attach_handles"], "deployable_id"),
        rows["device_profiles"],
        rows[ARQS],
    )


def json_object(text: str | None) -> dict[str, Any]:
    """Empty for anything else."""
    try:
        value = json.loads(text or "")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _url(connection: str) -> sa.URL:
    """No error repeats any of it, as a password that is not quoted ends up in the other parts."""
    wrong = ConfigError(
        "--connection: not a URL such as mysql+pymysql://user:password@host/cyborg; in a password, write @ as %40"
    )
    try:
        url = sa.make_url(connection.strip())
    except (sa.exc.ArgumentError, ValueError):
        raise wrong from None
    if not url.database or "@" in (url.host or ""):
        raise wrong
    if url.get_backend_name() == "sqlite":
        return url.set(database=Path(url.database).absolute().as_uri(), query={"mode": "ro", "uri": "true"})
    if "@" in url.database:
        raise wrong
    return url.set(
        drivername=_DRIVERS.get(url.drivername, url.drivername), query={"connect_timeout": "10"} | dict(url.query)
    )


def _selects(conn: sa.Connection) -> dict[str, sa.Executable]:
    inspector = sa.inspect(conn)
    if missing := sorted(_COLUMNS.keys() - set(inspector.get_table_names())):
        raise ConfigError(f"--connection: not the database of Cyborg Train or later, as it has no table {missing[0]}")
    selects: dict[str, sa.Executable] = {}
    for table, listed in _COLUMNS.items():
        wanted = ["id", "uuid", *listed.split(), "created_at", "updated_at"]
        present = {column["name"] for column in inspector.get_columns(table)}
        if missing := sorted(set(wanted) - present - _ADDED_LATER):
            raise ConfigError(f"--connection: table {table} has no column {missing[0]}; run cyborg-dbsync upgrade")
        columns = [
            sa.column(name, sa.DateTime if name.endswith("_at") else None) if name in present else sa.null().label(name)
            for name in wanted
        ]
        selects[table] = sa.select(*columns).select_from(sa.table(table)).order_by(sa.column("id"))
    return selects


def _by(rows: list[Row], column: str) -> dict[int, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[getattr(row, column)].append(row)
    return grouped
