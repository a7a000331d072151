"""Creating and upgrading the schema, and checking that it is there."""

from pathlib import Path

import sqlalchemy as sa

from accelsvc.db.engine import Database
from accelsvc.model.errors import ConfigError, Unavailable

MIGRATIONS = Path(__file__).with_name("migrations")
# A revision is the number that starts its file's name, so that a service can check it without Alembic.
HEAD = max(path.name[:4] for path in MIGRATIONS.glob("versions/[0-9]*.py"))
_REVISION = sa.text("SELECT version_num FROM alembic_version")


def upgrade(conn: sa.Connection, to: str = "head") -> None:
    from alembic import command, config

    found = revision(conn)
    if found and found > HEAD:
        raise ConfigError(str(_mismatch(found)))
    settings = config.Config(attributes={"connection": conn})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, to)


def revision(conn: sa.Connection) -> str | None:
    names = sa.inspect(conn).get_table_names()
    if "extended_accelerator_requests" in names:
        raise ConfigError(
            "[database] connection names Cyborg's database: give accelsvc an empty one, "
            "then run accelsvc-manage import-cyborg"
        )
    found = conn.scalar(_REVISION) if "alembic_version" in names else None
    return str(found) if found else None


def require_current(db: Database) -> None:
    """Refuse to start on any other schema than this release's. A database that is down just now is no reason to."""
    try:
        found = db.run(revision)
    except Unavailable:
        return
    if mismatch := _mismatch(found):
        raise ConfigError(mismatch)


def check_health(conn: sa.Connection) -> None:
    """Raise `Unavailable` if the schema has changed under a running service, or could not be checked at its start."""
    if mismatch := _mismatch(conn.scalar(_REVISION)):
        raise Unavailable(mismatch)


def _mismatch(found: str | None) -> str | None:
    if found and found > HEAD:
        return f"the database is at revision {found}, from a later release; this one knows {HEAD}"
    if found != HEAD:
        return f"the database is at revision {found or 'none'}, not {HEAD}: run accelsvc-manage db sync"
    return None
