"""Reads and records the coverage of the detail tables: transactions, calls, trades, ledgers, balances and lifetimes.

They are written together. Inner calls and errors come from *diagnostics*, which a node need not record. Where its
source had none, the coverage of `calls` says so in the source's name.
"""

from collections.abc import Collection, Iterable

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.groups import Group, keys_of
from lumen_etl.store.coverage.records import (
    ALL_LEDGERS,
    Coverage,
    coverage_from_rows,
    read_coverage,
    record_coverage,
    to_multirange,
    watched_ledgers,
)
from lumen_etl.store.coverage.scope import EVERY_CONTRACT, Scope
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.declarations import raw_tables_in
from lumen_etl.store.schema.tables import CALLS, DETAIL_TABLES, TableSpec

WITHOUT_DIAGNOSTICS = " without diagnostics"


def read_detail_coverage(connection: Connection, tables: Iterable[TableSpec], within: Span = ALL_LEDGERS) -> Coverage:
    """Returns the coverage entries of all the detail tables among `tables`, together."""
    names = [spec.name for spec in tables if spec in DETAIL_TABLES]
    query = """select contract_id, version, source, range_agg(ledgers * %s) from lumen.coverage
               where table_name = any(%s) group by 1, 2, 3"""
    rows = connection.execute(query, [to_multirange(within), names]).fetchall() if names else []
    return coverage_from_rows(connection, rows)


def without_diagnostics(coverage: Coverage, contracts: Collection[str] = ()) -> Ranges:
    """Returns the ledgers in which the coverage of `calls` lacks diagnostics for any of these contracts, or at all."""
    lacking = Coverage(entry for entry in coverage.entries if entry.source.endswith(WITHOUT_DIAGNOSTICS))
    if not contracts:
        return lacking.stored_for_any
    return Ranges.union(
        lacking.stored_for(key) - _with_diagnostics(coverage).stored_for(key) for key in keys_of(contracts)
    )


def _with_diagnostics(coverage: Coverage) -> Coverage:
    return Coverage(entry for entry in coverage.entries if not entry.source.endswith(WITHOUT_DIAGNOSTICS))


def ledgers_without_diagnostics(
    connection: Connection, contracts: Collection[str] = (), within: Span = ALL_LEDGERS
) -> Ranges:
    """Returns the stored ledgers that may lack inner calls and errors, of these contracts or else of any."""
    return without_diagnostics(read_coverage(connection, CALLS.name, within), contracts)


def ledgers_without_optional_inputs(connection: Connection, spec: TableSpec, contract: str = EVERY_CONTRACT) -> Ranges:
    """Returns the ledgers that went into a table without its optional inputs, even if retention has dropped them."""
    if not spec.optional_details:
        return Ranges()
    built = watched_ledgers(connection, spec, [contract])[contract]
    inputs = [raw for raw in raw_tables_in(connection) if raw.name in spec.optional_details]
    if len(inputs) < len(spec.optional_details):
        return built
    return Ranges.union(built - watched_ledgers(connection, raw, [contract])[contract] for raw in inputs)


def record_call_coverage(connection: Connection, scope: Scope, source: str, undiagnosed: Ranges) -> None:
    """Records that `calls` stores the scope, from a source that had no diagnostics in the `undiagnosed` ledgers.

    What had diagnostics before keeps them, since a write never erases them. Call it under the publish lock.
    """
    before = _with_diagnostics(read_coverage(connection, CALLS.name, scope.span)).entries if undiagnosed else []
    record_coverage(connection, CALLS.name, scope, CALLS.code_version, source)
    for span in undiagnosed:
        lacking = Scope(span, scope.contracts)
        record_coverage(connection, CALLS.name, lacking, CALLS.code_version, source + WITHOUT_DIAGNOSTICS)
    # An entry for every contract displaces the others, and a group's displaces its members', so they go first.
    for entry in sorted(before, key=lambda e: (e.contract != EVERY_CONTRACT, not isinstance(e.contract, Group))):
        for kept in Coverage([entry._replace(ledgers=entry.ledgers & undiagnosed)]).scopes(scope):
            record_coverage(connection, CALLS.name, kept, entry.version, entry.source)
