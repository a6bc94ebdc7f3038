"""Deletes, under retention, the contract instances that were fetched over RPC and that no stored row needs."""

from collections.abc import Collection

from psycopg import sql

from lumen_etl.store.interfaces.instance_rows import takes_instances
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec

_CONTRACTS_PER_STEP = 1_000

# An instance without `has_events` was asked for by name. A deleted one is fetched again at its contract's next event.
_UNUSED = """
has_events and contract_id <> all(%(named)s)
and not exists (select from lumen.summaries
                where table_name = any(%(tables)s) and summaries.contract_id = fetched.contract_id)
and not (({has_latest_rows}) and (due_at is not null or {has_newer_rows}))"""


def prune_instances(connection: Connection, named: Collection[str]) -> None:
    """Deletes the fetched instances of contracts that have no rows left in any append table and are not `named`.

    If such a contract still has rows in a latest table, such as balances, its instance stays while it is queued to be
    fetched, or while it gives a latest table a newer row than the ledgers did.
    """
    declared = declared_tables(connection)
    latests = [spec for spec in declared.values() if spec.latest_of and not spec.rollup]
    by_contract = [spec for spec in latests if spec.key[0] == "contract_id"]
    unused = sql.SQL(_UNUSED).format(
        has_latest_rows=_any([_has_row(spec) for spec in by_contract]),
        has_newer_rows=_any([_is_newer_than(spec) for spec in by_contract if takes_instances(spec)]),
    )
    parameters = {"named": list(named), "tables": list(declared)}
    find = sql.SQL("select contract_id from lumen.instances as fetched where {}").format(unused)
    delete = sql.SQL("delete from lumen.instances as fetched where contract_id = any(%(step)s) and {}").format(unused)
    contracts = [contract for (contract,) in connection.execute(find, parameters)]
    for start in range(0, len(contracts), _CONTRACTS_PER_STEP):
        with publishing(connection):
            connection.execute(delete, parameters | {"step": contracts[start : start + _CONTRACTS_PER_STEP]})


def _any(conditions: list[sql.Composed]) -> sql.Composed:
    """Joins SQL conditions with `or`. No conditions give false."""
    return sql.SQL(" or ").join([sql.SQL("false"), *conditions])


def _has_row(spec: TableSpec, condition: str = "true") -> sql.Composed:
    """Returns an SQL condition: the table has a row that meets `condition` for the contract of `fetched`."""
    query = "exists (select from {} as stored where stored.contract_id = fetched.contract_id and {})"
    return sql.SQL(query).format(physical(spec.name), sql.SQL(condition))


def _is_newer_than(spec: TableSpec) -> sql.Composed:
    """Returns an SQL condition: the instance `fetched` gives this table a row that is newer than any it stores.

    The instance's rows are searched as text, because they may hold an escaped NUL, which jsonb refuses.
    """
    return sql.SQL("(strpos(coalesce(plugin_rows, ''), {}) > 0 and not {})").format(
        f'"{spec.name}":[{{', _has_row(spec, "stored.ledger >= fetched.modified_ledger")
    )
