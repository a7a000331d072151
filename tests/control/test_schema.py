import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from accelsvc.db import schema, tables
from accelsvc.db.engine import Database
from accelsvc.model.errors import ConfigError
from tests.support import hardware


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


def test_a_running_api_is_unhealthy_on_the_schema_of_a_later_release(make_rig):
    rig = make_rig()
    assert rig.admin("GET", "/healthcheck").status == 200
    rig.sql(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    try:
        reply = rig.admin("GET", "/healthcheck")
    finally:
        rig.sql(sa.text(f"UPDATE alembic_version SET version_num = '{schema.HEAD}'"))
    assert reply.status == 503
    assert "later release" in reply.fault
