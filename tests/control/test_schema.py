import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from accelsvc.db import devices, schema, tables
from accelsvc.db.engine import Database
from accelsvc.model.errors import ConfigError
from tests.support import hardware

RECORDED = sorted(Path(__file__).with_name("recorded").glob("database-*.json"))


def test_the_migrations_make_the_schema_that_the_code_uses(rig):
    assert rig.db.run(lambda conn: compare_metadata(MigrationContext.configure(conn), tables.metadata)) == []


def test_sync_again_keeps_everything(rig):
    instance = rig.host(hardware.card()).boot({"resources:CUSTOM_PCI": "1"})
    before = rig.nova.arqs_of(instance)
    rig.db.transact(schema.upgrade)
    assert rig.nova.arqs_of(instance) == before


def test_a_database_that_is_empty_later_or_cyborgs_is_named_as_such(make_rig, tmp_path):
    conf = make_rig().conf
    conf.set_override("connection", f"sqlite:///{tmp_path}/other.sqlite", "database")
    db = Database(conf)
    with pytest.raises(ConfigError, match="db sync"):
        schema.require_current(db)
    db.transact(schema.upgrade)
    db.run(lambda conn: conn.execute(sa.text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(ConfigError, match="later release"):
        schema.require_current(db)
    with pytest.raises(ConfigError, match="later release"):
        db.transact(schema.upgrade)
    db.run(lambda conn: conn.execute(sa.text("CREATE TABLE extended_accelerator_requests (id INTEGER)")))
    with pytest.raises(ConfigError, match="import-cyborg"):
        db.transact(schema.upgrade)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_the_database_of_each_release_opens_whole(make_rig, tmp_path, path):
    """A release that changes the schema records one. Its stored JSON must stay readable too."""
    recorded, file = json.loads(path.read_text()), tmp_path / "old.sqlite"
    with closing(sqlite3.connect(file)) as old:
        old.executescript("\n".join(recorded["sql"]))
    rig = make_rig(database={"connection": f"sqlite:///{file}"}, empty=False)
    rig.db.transact(schema.upgrade)
    for collection, before in recorded["shown"].items():
        # From 2.4 on, a handle has more keys than it had.
        (after,) = (
            rig.admin.at("2.3" if collection == "accelerator_requests" else "2.4").get(f"/v2/{collection}").values()
        )
        assert [{key: new[key] for key in item} for item, new in zip(before, after, strict=True)] == before
    stored = rig.db.run(devices.of_host, 1)
    assert [bool(part.sync.seen) for device in stored for part in device.deployables] == [True] * len(stored) != []
