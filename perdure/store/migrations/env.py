"""Alembic runs this on the connection that `Database.migrate` has opened and locked."""

from alembic import context

from perdure.store.schema import Row

context.configure(
    context.config.attributes["connection"], target_metadata=Row.metadata, version_table="perdure_version"
)
context.run_migrations()
