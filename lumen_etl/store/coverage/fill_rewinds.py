"""Rewinds the readers that filter on a column with placeholders, once those can be filled.

A *placeholder* stands for an address in the contract's row of a latest table. While that row is unknown the address
reads as null, so a reader that filters on it has passed over the row.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from psycopg import sql

from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.rewinds import Rewind, RewindKind, RewindTarget
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.fills import has_placeholder


@contextmanager
def rewinding_fills(connection: Connection, contracts: Collection[str] = ()) -> Iterator[None]:
    """Runs a block that may make the rows of these contracts known, or of any, and then records the rewinds.

    Call it outside the publish lock, since it searches for the placeholders.
    """
    specs = [spec for spec in declared_tables(connection).values() if spec.public and not spec.latest_of]
    sources = {fill.within for spec in specs for fill in spec.fills}
    before = {table: _known_contracts(connection, table, contracts) for table in sources}
    yield
    gained = {table: _known_contracts(connection, table, contracts) - before[table] for table in sources}
    query = (
        "select min(ledger), max(ledger), array_agg(distinct contract_id) from {} where contract_id = any(%s) and ({})"
    )
    for spec in specs:
        for fill in (fill for fill in spec.fills if gained[fill.within]):
            statement = sql.SQL(query).format(physical(spec.name), has_placeholder(spec))
            first, last, affected = connection.execute(statement, [list(gained[fill.within])]).fetchall()[0]
            if first:
                with publishing(connection):
                    for target in (RewindTarget(spec.name, RewindKind.COLUMN, column) for column in fill.columns):
                        rewinds.record(connection, Rewind(target, first, last, rewinds.contracts_to_name(affected)))


def _known_contracts(connection: Connection, table: str, among: Collection[str]) -> set[str]:
    """Returns the contracts that have a row in a latest table, or a fetched instance that gives them one."""
    query = sql.SQL(
        """select contract_id from (select contract_id from {} union all
                                    select contract_id from lumen.instances where strpos(plugin_rows, %s) > 0) as known
           where %s or contract_id = any(%s::text[])"""
    ).format(physical(table))
    return {contract for (contract,) in connection.execute(query, [f'"{table}":[{{', not among, list(among)])}
