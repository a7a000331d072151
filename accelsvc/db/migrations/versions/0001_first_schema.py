"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

TIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql", "mariadb")
BIG_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _create(name: str, required: dict[str, Any], optional: dict[str, Any], *more: Any) -> None:
    """The first column is the key. Text compares exactly, case and trailing spaces too, on every backend."""
    key, dialect = next(iter(required)), op.get_bind().dialect
    collation = "utf8mb4_nopad_bin" if getattr(dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
    options: dict[str, Any] = {"sqlite_autoincrement": key == "id"}
    if dialect.name in ("mysql", "mariadb"):
        options = {
            f"{dialect.name}_{k}": v
            for k, v in {"engine": "InnoDB", "charset": "utf8mb4", "collate": collation}.items()
        }
    op.create_table(
        name,
        *(sa.Column(column, kind, nullable=False, primary_key=column == key) for column, kind in required.items()),
        *(sa.Column(column, kind) for column, kind in optional.items()),
        *more,
        **options,
    )


def upgrade() -> None:
    _create(
        "hosts",
        {
            "id": sa.Integer,
            "name": sa.String(255),
            "hostname": sa.String(255),
            "root_names": LONG_TEXT,
            "deleted": sa.Boolean,
            "turn": sa.BigInteger,
            "agent_problems": LONG_TEXT,
            "problems": LONG_TEXT,
            "synced": sa.Boolean,
            "failures": sa.Integer,
            "verify_at": TIME,
            "busy_until": TIME,
            "created_at": TIME,
        },
        {
            "root_name": sa.String(255),
            "root_uuid": sa.String(36),
            "disabled": sa.String(255),
            "machine": sa.String(64),
            "digest": sa.String(64),
            "file_digest": sa.String(128),
            "agent_version": sa.String(64),
            "last_seen_at": TIME,
            "rival_seen_at": TIME,
        },
        sa.UniqueConstraint("name", name="uniq_hosts0name"),
        sa.UniqueConstraint("root_name", name="uniq_hosts0root_name"),
        sa.Index("ix_hosts_hostname", "hostname"),
        sa.Index("ix_hosts_verify_at", "verify_at"),
    )
    _create(
        "devices",
        {
            "id": sa.Integer,
            "uuid": sa.String(36),
            "host_id": sa.Integer,
            "revision": sa.BigInteger,
            "facts": LONG_TEXT,
            "address": sa.String(64),
            "vendor_id": sa.String(64),
            "product_id": sa.String(64),
            "driver": sa.String(64),
            "type": sa.String(64),
            "model": sa.String(255),
            "health": sa.String(16),
            "replaced": sa.Boolean,
            "adopted": sa.Boolean,
            "created_at": TIME,
        },
        {
            "dirty_since": TIME,
            "request_id": sa.String(64),
            "disabled": sa.String(255),
            "blocked": sa.Text,
            "missing_since": TIME,
            "updated_at": TIME,
        },
        sa.ForeignKeyConstraint(["host_id"], ["hosts.id"], name="fk_devices_host_id"),
        sa.UniqueConstraint("uuid", name="uniq_devices0uuid"),
        sa.Index("ix_devices_dirty_since", "dirty_since"),
        sa.Index("ix_devices_host_id", "host_id"),
    )
    _create(
        "deployables",
        {
            "id": sa.Integer,
            "uuid": sa.String(36),
            "device_id": sa.Integer,
            "name": sa.String(255),
            "rp_uuid": sa.String(36),
            "offer": LONG_TEXT,
            "total": sa.Integer,
            "adopted": sa.Boolean,
            "adopted_traits": LONG_TEXT,
            "published_traits": LONG_TEXT,
            "created_at": TIME,
        },
        {"seen": LONG_TEXT, "idle_since": TIME, "updated_at": TIME},
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name="fk_deployables_device_id"),
        sa.UniqueConstraint("rp_uuid", name="uniq_deployables0rp_uuid"),
        sa.UniqueConstraint("uuid", name="uniq_deployables0uuid"),
        sa.Index("ix_deployables_device_id", "device_id"),
        sa.Index("ix_deployables_name", "name"),
    )
    _create(
        "attributes",
        {
            "id": sa.Integer,
            "uuid": sa.String(36),
            "deployable_id": sa.Integer,
            "key": sa.String(255),
            "value": sa.String(255),
            "by_operator": sa.Boolean,
            "created_at": TIME,
        },
        {"updated_at": TIME},
        sa.ForeignKeyConstraint(
            ["deployable_id"], ["deployables.id"], name="fk_attributes_deployable_id", ondelete="CASCADE"
        ),
        sa.UniqueConstraint("deployable_id", "key", name="uniq_attributes0deployable_id"),
        sa.UniqueConstraint("uuid", name="uniq_attributes0uuid"),
    )
    _create(
        "device_profiles",
        {
            "id": sa.Integer,
            "uuid": sa.String(36),
            "name": sa.String(255),
            "groups": LONG_TEXT,
            "created_at": TIME,
        },
        {"description": sa.String(255), "updated_at": TIME},
        sa.UniqueConstraint("name", name="uniq_device_profiles0name"),
        sa.UniqueConstraint("uuid", name="uniq_device_profiles0uuid"),
    )
    _create(
        "arqs",
        {
            "id": BIG_ID,
            "uuid": sa.String(36),
            "profile_id": sa.Integer,
            "group_id": sa.Integer,
            "state": sa.String(16),
            "created_at": TIME,
        },
        {
            "project_id": sa.String(255),
            "binding_uuid": sa.String(36),
            "instance_uuid": sa.String(36),
            "updated_at": TIME,
        },
        sa.ForeignKeyConstraint(["profile_id"], ["device_profiles.id"], name="fk_arqs_profile_id"),
        sa.UniqueConstraint("uuid", name="uniq_arqs0uuid"),
        sa.Index("ix_arqs_instance_uuid", "instance_uuid"),
        sa.Index("ix_arqs_profile_id", "profile_id"),
        sa.Index("ix_arqs_project_id", "project_id"),
    )
    _create(
        "bindings",
        {
            "id": BIG_ID,
            "uuid": sa.String(36),
            "state": sa.String(16),
            "device_id": sa.Integer,
            "offer_key": sa.String(64),
            "place": sa.String(64),
            "one_time": sa.Boolean,
            "needs_cleaning": sa.Boolean,
            "arq_uuid": sa.String(36),
            "instance_uuid": sa.String(36),
            "profile_name": sa.String(255),
            "hostname": sa.String(255),
            "device_uuid": sa.String(36),
            "driver": sa.String(64),
            "rp_uuid": sa.String(36),
            "resource_class": sa.String(255),
            "handle_type": sa.String(32),
            "handle_info": LONG_TEXT,
            "type_id": sa.String(255),
            "memory_mb": sa.Integer,
            "millicores": sa.Integer,
            "bound_at": TIME,
            "untold": sa.SmallInteger,
        },
        {
            "slot": sa.Integer,
            "project_id": sa.String(255),
            "released_at": TIME,
            "request_id": sa.String(64),
            "check_at": TIME,
            "orphan_since": TIME,
        },
        sa.UniqueConstraint("device_id", "slot", "place", name="uniq_bindings0device_id"),
        sa.UniqueConstraint("uuid", name="uniq_bindings0uuid"),
        sa.Index("ix_bindings_check_at", "check_at"),
        sa.Index("ix_bindings_hostname", "hostname"),
        sa.Index("ix_bindings_project_id", "project_id"),
        sa.Index("ix_bindings_rp_uuid", "rp_uuid"),
        sa.Index("ix_bindings_instance_uuid", "instance_uuid"),
        sa.Index("ix_bindings_released_at", "released_at"),
        sa.Index("ix_bindings_untold", "untold"),
    )
    _create("imported", {"uuid": sa.String(36)}, {})
    _create(
        "counters",
        {"name": sa.String(64), "value": sa.Double},
        {},
    )
