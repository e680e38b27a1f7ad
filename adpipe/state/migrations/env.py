"""Alembic's entry point, run by `migrate` inside its transaction."""

from alembic import context

from adpipe.state.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
