"""Device profiles."""

from collections.abc import Sequence

import sqlalchemy as sa
from oslo_db import exception as db_error

from accelsvc.common import clock
from accelsvc.db import paging
from accelsvc.db.records import columns_of
from accelsvc.db.tables import arqs, profiles
from accelsvc.model.errors import Code, Conflict, NotFound
from accelsvc.model.profiles import DeviceProfile, Group

_SELECT = sa.select(*columns_of(DeviceProfile, profiles))
_BY_NAME = _SELECT.where(profiles.c.name == sa.bindparam("name"))


def by_name(conn: sa.Connection, name: str) -> DeviceProfile | None:
    row = conn.execute(_BY_NAME, {"name": name}).first()
    return DeviceProfile(*row) if row else None


def by_uuid(conn: sa.Connection, uuid: str) -> DeviceProfile | None:
    row = conn.execute(_SELECT.where(profiles.c.uuid == uuid)).first()
    return DeviceProfile(*row) if row else None


def listing(
    conn: sa.Connection, names: Sequence[str] | None = None, page: paging.Page = paging.ALL
) -> list[DeviceProfile]:
    if names is not None and len(names) == 1 and page == paging.ALL:  # Nova's call, for which a statement is ready
        return [DeviceProfile(*row) for row in conn.execute(_BY_NAME, {"name": names[0]})]
    select = _SELECT if names is None else _SELECT.where(profiles.c.name.in_(names))
    return [DeviceProfile(*row) for row in paging.fetch(conn, select, page, profiles.c.uuid)]


def create(conn: sa.Connection, uuid: str, name: str, description: str | None, groups: list[Group]) -> DeviceProfile:
    values = {"uuid": uuid, "name": name, "description": description, "groups": groups, "created_at": clock.now()}
    try:
        conn.execute(profiles.insert(), values)
    except db_error.DBDuplicateEntry as error:
        field = "uuid" if "uuid" in error.columns else "name"
        message = f"{field}: a device profile with the {field} {values[field]} already exists"
        raise Conflict(message, Code.DUPLICATE) from None
    return DeviceProfile(*conn.execute(_BY_NAME, {"name": name}).one())


def delete(conn: sa.Connection, names: Sequence[str] = (), uuids: Sequence[str] = ()) -> None:
    chosen = profiles.c.name.in_(names) | profiles.c.uuid.in_(uuids)
    used = sa.exists().where(arqs.c.profile_id == profiles.c.id).label("used")
    rows = conn.execute(sa.select(profiles.c.name, profiles.c.uuid, used).where(chosen)).all()
    if unknown := {*names, *uuids} - {value for row in rows for value in (row.name, row.uuid)}:
        raise NotFound(f"device profile {min(unknown)[:255]} was not found")
    in_use = [row.name for row in rows if row.used]
    try:
        if not in_use:
            conn.execute(profiles.delete().where(chosen))
            return
    except db_error.DBReferenceError:
        in_use = [row.name for row in rows]
    raise Conflict(f"device profile {', '.join(in_use)} still has accelerator requests", Code.PROFILE_IN_USE)
