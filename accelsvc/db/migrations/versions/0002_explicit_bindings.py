"""Plain column names, machine ids, marks, the keys of attach handles, and more of what the reconciler remembers.

MySQL cannot roll back a change to a table, so every step looks first whether an interrupted run has made it.
"""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0002"
down_revision = "0001"

TIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql", "mariadb")
# Revision 0001 told a driver's traits from the others only by these.
DRIVER_TRAIT_PREFIXES = ("CUSTOM_PCI_", "CUSTOM_NVIDIA_", "CUSTOM_MDEV_", "CUSTOM_ACCEL_", "CUSTOM_FAKE_")
PAGE = 2000


def upgrade() -> None:
    _rename("hosts", "machine", "boot_id", sa.String(64), nullable=True)
    _rename("hosts", "turn", "report_generation", sa.BigInteger(), nullable=False)
    _rename("hosts", "rival_seen_at", "duplicate_agent_seen_at", TIME, nullable=True)
    _add("hosts", sa.Column("machine_id", sa.String(36)))
    if "ix_hosts_machine_id" not in _indexes("hosts"):
        op.create_index("ix_hosts_machine_id", "hosts", ["machine_id"], unique=True)
    _add("hosts", sa.Column("root_name_is_set", sa.Boolean, nullable=False, server_default=sa.false()))
    _add("hosts", sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"))
    _add("hosts", sa.Column("full_read_at", TIME))
    _add("hosts", sa.Column("root_generation", sa.Integer))
    _add("hosts", sa.Column("root_traits", LONG_TEXT))

    _add("devices", sa.Column("marks", LONG_TEXT))
    _add("deployables", sa.Column("driver_traits", LONG_TEXT))
    _add("deployables", sa.Column("unbound_since", LONG_TEXT))

    if "ix_bindings_untold" in _indexes("bindings"):
        op.drop_index("ix_bindings_untold", "bindings")
    _rename("bindings", "untold", "pending_announcements", sa.SmallInteger(), nullable=False)
    if "ix_bindings_pending_announcements" not in _indexes("bindings"):
        op.create_index("ix_bindings_pending_announcements", "bindings", ["pending_announcements"])
    _add("bindings", sa.Column("unallocated", sa.Boolean, nullable=False, server_default=sa.false()))
    _add("bindings", sa.Column("managed", sa.Boolean, nullable=False, server_default=sa.true()))
    _add("bindings", sa.Column("stateful", sa.Boolean, nullable=False, server_default=sa.false()))
    _add("bindings", sa.Column("numa_node", sa.Integer))

    _fill_bindings()
    _fill_from_devices()
    _fill_deployables()


def _fill_bindings() -> None:
    # `check_at` also stood for "has no allocation". It is now only the reaper's timer.
    op.execute("UPDATE bindings SET unallocated = TRUE WHERE check_at IS NOT NULL")
    op.execute("UPDATE bindings SET check_at = NULL WHERE check_at IS NOT NULL AND state <> 'bound'")
    # A PCI handle with a type is a vendor-VFIO vGPU.
    op.execute("UPDATE bindings SET managed = FALSE WHERE driver = 'nvidia' AND handle_type = 'PCI' AND type_id <> ''")


def _fill_from_devices() -> None:
    conn = op.get_bind()
    describe = sa.text(
        "UPDATE bindings SET numa_node = :numa_node, stateful = :stateful WHERE device_id = :id AND slot IS NOT NULL"
    )
    mark = sa.text("UPDATE bindings SET one_time = TRUE WHERE device_id = :id AND slot IS NOT NULL AND state = 'bound'")
    held = set(conn.scalars(sa.text("SELECT DISTINCT device_id FROM bindings WHERE slot IS NOT NULL")))
    for rows in _pages("devices", "facts"):
        for device_id, text in rows:
            facts = json.loads(text)
            if device_id in held:
                values = {"numa_node": facts.get("numa_node"), "stateful": facts.get("type") == "SSD"}
                conn.execute(describe, values | {"id": device_id})
                if facts.get("one_time_use"):  # the rule may have gained it while the guest was there
                    conn.execute(mark, {"id": device_id})
            # Vendor-VFIO vGPUs were offered only on the operator's word that Nova attaches them unmanaged.
            offers = facts.get("offers", []) if facts["driver"] == "nvidia" else []
            for offer in offers:
                if offer["handle_type"] == "PCI" and offer.get("sizes"):
                    offer.update(managed=False, nova_attaches_unmanaged=True)
            # The health file was the only other cause of this health.
            if facts.get("health") == "unhealthy" and facts.get("reason") != "it has fallen off the PCI bus":
                facts["health_mark"] = facts.get("reason")
            if facts != json.loads(text):
                values = {"facts": json.dumps(facts), "id": device_id}
                conn.execute(sa.text("UPDATE devices SET facts = :facts WHERE id = :id"), values)


def _fill_deployables() -> None:
    table = sa.table("deployables", sa.column("id"), sa.column("driver_traits"), sa.column("unbound_since"))
    for rows in _pages("deployables", "offer, published_traits"):
        ids_by_traits: dict[str, list[int]] = {}
        for deployable_id, offer, published in rows:
            offered = json.loads(offer).get("traits", [])
            traits = [
                name for name in json.loads(published) if name in offered or name.startswith(DRIVER_TRAIT_PREFIXES)
            ]
            ids_by_traits.setdefault(json.dumps(sorted(traits)), []).append(deployable_id)
        for text, ids in ids_by_traits.items():
            op.execute(table.update().where(table.c.id.in_(ids)).values(driver_traits=text, unbound_since="{}"))


def _pages(table: str, columns: str) -> Iterator[list[Any]]:
    select, last = sa.text(f"SELECT id, {columns} FROM {table} WHERE id > :last ORDER BY id LIMIT {PAGE}"), 0
    while rows := list(op.get_bind().execute(select, {"last": last})):
        yield rows
        last = rows[-1].id


def _columns(table: str) -> set[str]:
    return {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}


def _indexes(table: str) -> set[str | None]:
    return {index["name"] for index in sa.inspect(op.get_bind()).get_indexes(table)}


def _add(table: str, column: sa.Column[Any]) -> None:
    if column.name not in _columns(table):
        op.add_column(table, column)


def _rename(table: str, old: str, new: str, kind: sa.types.TypeEngine[Any], nullable: bool) -> None:
    if old in _columns(table):
        op.alter_column(table, old, new_column_name=new, existing_type=kind, existing_nullable=nullable)
