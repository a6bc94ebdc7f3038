"""How complete the database is."""

from lumen_etl.store.database import Connection
from lumen_etl.store.gaps import Standing
from lumen_etl.store.schema import declared_tables


def standings(connection: Connection) -> list[Standing]:
    """Of every public table, from one snapshot."""
    with connection.transaction():
        connection.execute("set transaction isolation level repeatable read")
        return [Standing.read(connection, spec) for spec in declared_tables(connection).values() if spec.public]
