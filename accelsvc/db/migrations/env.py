"""Alembic runs this file. `accelsvc.db.schema` hands it a connection."""

from alembic import context

from accelsvc.db import tables

context.configure(
    connection=context.config.attributes["connection"], target_metadata=tables.metadata, render_as_batch=True
)
with context.begin_transaction():
    context.run_migrations()
