"""Runs the migrations when Alembic loads this file. `migrate` supplies the connection, already in a transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table_schema="lumen")
context.run_migrations()
