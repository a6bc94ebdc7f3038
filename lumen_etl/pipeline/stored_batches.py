"""Reads batches back from the raw tables, so that a plugin's table can be built without reading the chain.

A rule is one function of a plugin table, with the inputs, contracts and event names that it asks for. A segment is a
PostgreSQL partition, and locators are an index that maps a hashed topic to the segment's ledgers that have it. A probe
is one index lookup, for a single ledger. The context tables store what contracts outside the contract filter did in
the same operations as those inside it.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

import polars as pl
from psycopg import sql

from lumen_etl.chain.positions import LAST_INDEX
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.pipeline.batch import MAX_BATCH_ROWS, Batch
from lumen_etl.pipeline.plugins.catalog import PluginTable
from lumen_etl.pipeline.raw_inputs import OPERATION_INPUTS, RAW_INPUTS, RawInput
from lumen_etl.plugin.tables import Rule
from lumen_etl.runtime.concurrency import ordered_map
from lumen_etl.sources.operations import OPERATION_ID
from lumen_etl.store.audit import locator_audit
from lumen_etl.store.coverage.records import Coverage, read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.locators import locator_index
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection, Database
from lumen_etl.store.schema.columns import ORIGIN, Column
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import raw_tables_in
from lumen_etl.store.schema.tables import EVENTS, TableSpec

R = TypeVar("R")

# Probes replace a scan only if there are few of them, both in all and for the number of rows in the segment.
_MAX_PROBES = 200_000
_ROWS_WORTH_A_PROBE = 10
_SMALLEST_SHARE_TO_LOCATE = 1 / 20  # Checking a segment's locators costs about as much as reading this part of it.
_SESSION_SETTINGS = "set jit = off; set max_parallel_workers_per_gather = 0; set work_mem = '64MB'"


def map_batches(
    function: Callable[[Batch], R],
    database: Database,
    scope: Scope,
    tables: Sequence[PluginTable],
    threads: int,
    *,
    use_locators: bool = True,
) -> Generator[R]:
    """Reads a scope within one segment as batches, and yields the function's result for each, in ledger order.

    Only the rows that the plugin `tables` can use are read. Each thread has its own connection.
    """
    with database.connect() as connection:
        segment = database.segment_of(scope.span.first)
        located = _locate(connection, segment, scope, tables) if use_locators else None
        reader = _Reader(scope, tables, located, _held_details(connection, scope, tables))
        spans = list(reader.batch_spans(connection))
    local, opened = threading.local(), ExitStack()

    def read_and_apply(span: Span) -> R:
        if not hasattr(local, "connection"):
            local.connection = opened.enter_context(closing(database.connect()))
            local.connection.execute(_SESSION_SETTINGS)
        return function(reader.read_batch(local.connection, span))

    with opened, closing(ordered_map(read_and_apply, spans, threads=threads, ahead=threads + 1, wait=True)) as results:
        yield from results


def _held_details(connection: Connection, scope: Scope, tables: Sequence[PluginTable]) -> dict[str, Coverage]:
    """Returns the coverage of each detail table that these tables take and that holds any of the scope, by name."""
    names = {name for table in tables for name in (*table.spec.details, *table.spec.optional_details)}
    stored = [spec.name for spec in raw_tables_in(connection) if spec.name in names] if names else []
    coverages = {name: read_coverage(connection, name, scope.span) for name in stored}
    return {name: coverage for name, coverage in coverages.items() if any(coverage.scopes(scope))}


def _is_covered(coverage: Coverage, scope: Scope) -> pl.Expr | None:
    """Returns an expression that is true for the scope's covered rows, or None if all of them are covered."""
    if not any(Ranges([scope.span]) - coverage.stored_for(key) for key in scope.coverage_keys):
        return None
    conditions = [
        pl.col("ledger").is_between(*part.span)
        & (pl.col("contract_id").is_in(part.contracts) if part.contracts else True)
        for part in coverage.scopes(scope)
    ]
    return pl.any_horizontal(pl.lit(False), *conditions)


def _locate(
    connection: Connection, segment: Span, scope: Scope, tables: Sequence[PluginTable]
) -> list[tuple[int, str]] | None:
    """Returns each ledger and contract that may have an event that the tables ask for, according to the locators.

    Returns None if the events must be scanned instead: a rule takes events of any name, a scan would be cheaper, or
    the locators do not match their checksum.
    """
    rules = [rule for table in tables for rule in table.rules if "events" in rule.inputs]
    if not rules or not all(rule.event_names for rule in rules):
        return None
    # The summaries (stored row counts) are used only to estimate the cost, so that damage to them cannot lose a row.
    query = """select coalesce(sum(row_count), 0)::int8, coalesce(max(last_ledger) - min(first_ledger)::int8, 0)
               from lumen.summaries where table_name = %s and segment = %s"""
    ((row_count, ledger_count),) = connection.execute(query, [EVENTS.name, segment.first])
    if scope.span.size < ledger_count * _SMALLEST_SHARE_TO_LOCATE:
        return None
    contracts = scope.contracts or _contracts_with_events(connection, segment)
    keys = {
        locator_index.topic_key(contract, 0, json.dumps(name, ensure_ascii=False)): contract
        for rule in rules
        for contract in contracts.intersection(rule.contracts or contracts)
        for name in rule.event_names
    }
    if (
        entries := locator_audit.checked_topic_entries(connection, segment.first, locator_index.prefixes_of(keys))
    ) is None:
        return None
    found = locator_index.ledgers_by_key(entries, keys, segment.first)
    places = {(ledger, keys[key]) for key, ledgers in found.items() for ledger in ledgers}
    return sorted(places) if len(places) <= min(row_count // _ROWS_WORTH_A_PROBE, _MAX_PROBES) else None


def _contracts_with_events(connection: Connection, segment: Span) -> frozenset[str]:
    """Returns the contracts that have events in the segment, by skipping through its index from one to the next."""
    query = sql.SQL(
        """with recursive found (contract) as (
               select min(contract_id) from {0} where {1}
               union all select (select min(contract_id) from {0} where {1} and contract_id > contract)
               from found where contract is not null)
           select contract from found where contract is not null"""
    )
    rows = connection.execute(query.format(physical(EVENTS.name), Scope(segment).condition))
    return frozenset(contract for (contract,) in rows)


class _Reader:
    """Reads the stored raw rows that some plugin tables take as input."""

    def __init__(
        self,
        scope: Scope,
        tables: Sequence[PluginTable],
        located: list[tuple[int, str]] | None,
        details: dict[str, Coverage],
    ) -> None:
        """`located` lists the only ledgers and contracts to look for events in. None means all of the scope.

        `details` has the coverage of each detail table to read.
        """
        self._scope, self._located, self._details = scope, located, details
        self._rules = [rule for table in tables for rule in table.rules]
        self._tables_taking_operations = [table for table in tables if any(map(_takes_operations, table.rules))]

    def _select_matching(self, input_name: str, span: Span) -> sql.Composed:
        """Returns a query for the stored rows in the span that any rule wants as its raw input `input_name`."""
        spec = RAW_INPUTS[input_name].table
        if spec.spans_contracts:
            return sql.SQL("select * from {} where {}").format(physical(spec.name), Scope(span).condition)
        conditions: list[sql.Composable] = [sql.Literal(False)]
        for rule in (rule for rule in self._rules if input_name in rule.inputs):
            filters = {"contract_id": rule.contracts, "event_name": rule.event_names if input_name == "events" else ()}
            parts = [
                sql.SQL("{} = any({})").format(sql.Identifier(column), list(values))
                for column, values in filters.items()
                if values
            ]
            conditions.append(sql.SQL(" and ").join([sql.Literal(True), *parts]))
        rows = sql.SQL("select * from {} where {} and ({})").format(
            physical(spec.name), Scope(span, self._scope.contracts).condition, sql.SQL(" or ").join(conditions)
        )
        if spec != EVENTS or self._located is None:
            return rows
        places = [place for place in self._located if span.first <= place[0] <= span.last]
        return _probes(rows, "ledger = a and contract_id = b", places, "text")

    def batch_spans(self, connection: Connection) -> Iterator[Span]:
        """Splits the scope's ledgers into spans that each have about one batch of rows."""
        span = self._scope.span
        queries = [self._select_matching(name, span) for name in ("changes", *self._details)]
        if self._located is not None:
            queries.append(self._select_matching("events", span))
        elif any("events" in rule.inputs for rule in self._rules):  # Counting them all needs only the index.
            queries.append(sql.SQL("select * from {} where {}").format(physical(EVENTS.name), Scope(span).condition))
        counts: Counter[int] = Counter()
        for rows in queries:
            query = sql.SQL("select ledger, count(*) from ({}) as matching group by 1").format(rows)
            counts.update(dict(connection.execute(query).fetchall()))
        first, size = span.first, 0
        for ledger, count in sorted(counts.items()):
            size += count
            if size >= MAX_BATCH_ROWS and ledger < span.last:
                yield Span(first, ledger)
                first, size = ledger + 1, 0
        yield Span(first, span.last)

    def read_batch(self, connection: Connection, span: Span) -> Batch:
        """Reads the span's matching rows and, if a rule takes whole operations, the other rows of their operations."""
        frames = [self._read_input(connection, raw, span) for raw in OPERATION_INPUTS.values()]
        details = {name: self._read_input(connection, RAW_INPUTS[name], span) for name in self._details}
        if self._tables_taking_operations:
            operations = self._needed_operations(frames[0], frames[1], details)
            frames = [
                pl.concat([frame, *self._read_operations(connection, span, operations, raw)])
                for frame, raw in zip(frames, OPERATION_INPUTS.values(), strict=True)
            ]
            frames = [frame.unique(["ledger", "position"]) for frame in frames]
        wanted = pl.col("contract_id").is_in(list(self._scope.contracts)) if self._scope.contracts else pl.lit(True)
        events, changes = (frame.sort("ledger", "position").with_columns(wanted=wanted) for frame in frames)
        details = {name: frame.sort("ledger", "position") for name, frame in details.items()}
        scope = Scope(span, self._scope.contracts)
        covered = {name: _is_covered(coverage, scope) for name, coverage in self._details.items()}
        partly_held = {name: condition for name, condition in covered.items() if condition is not None}
        return Batch(span, events, changes, (), details, scope.contracts, partly_held)

    def _read_input(self, connection: Connection, raw: RawInput, span: Span) -> pl.DataFrame:
        return raw.typed(wire.read_frame(connection, (*ORIGIN, *raw.columns), self._select_matching(raw.name, span)))

    def _needed_operations(
        self, events: pl.DataFrame, changes: pl.DataFrame, details: dict[str, pl.DataFrame]
    ) -> list[tuple[int, int]]:
        """Returns the ledger and first position of each operation that a rule will need in whole."""
        rules = [rule for table in self._tables_taking_operations for rule in table.rules if _takes_operations(rule)]
        # If every such rule names its events and no other table feeds it, the other events' operations are not needed.
        if all(rule.event_names for rule in rules) and not any(
            table.upstream for table in self._tables_taking_operations
        ):
            events = events.filter(pl.col("event_name").is_in([name for rule in rules for name in rule.event_names]))
            changes = changes if any("changes" in rule.inputs for rule in rules) else changes.clear()
        first = pl.col("position") // (LAST_INDEX + 1) * (LAST_INDEX + 1)
        taken = {name for table in self._tables_taking_operations for name in table.spec.details}
        frames = events, changes, *(frame for name, frame in details.items() if name in taken)
        places = (frame.filter(OPERATION_ID.is_not_null()).select("ledger", first) for frame in frames)
        return pl.concat(places).unique().sort("ledger", "position").rows()

    def _read_operations(
        self, connection: Connection, span: Span, operations: list[tuple[int, int]], raw: RawInput
    ) -> list[pl.DataFrame]:
        """Returns every stored row of these operations, in two frames with the same columns.

        The first is from the raw table, which has the indexed contracts' rows. The second is from its context table,
        which has those of other contracts.
        """

        def read(table: TableSpec, scope: Scope, columns: Sequence[Column]) -> pl.DataFrame:
            rows = sql.SQL("select * from {} where {}").format(physical(table.name), scope.condition)
            inside = f"ledger = a and position between b and b + {LAST_INDEX}"
            return wire.read_frame(connection, columns, _probes(rows, inside, operations, "int8"))

        assert raw.context
        indexed = read(raw.table, Scope(span), (*ORIGIN, *raw.columns))
        others = read(raw.context, Scope(span, self._scope.contracts), raw.context.stored_columns)
        return [indexed, others.with_columns(contract_id="actual_contract_id").select(indexed.columns)]


def _takes_operations(rule: Rule) -> bool:
    """Returns whether the rule has the input `operation_events` or `operation_changes`."""
    return any(name in OPERATION_INPUTS for name in rule.inputs)


def _probes(rows: sql.Composed, condition: str, pairs: Sequence[tuple[int, object]], sql_type: str) -> sql.Composed:
    """Returns a query that runs the query `rows` once for each pair, with `condition` added to its WHERE clause.

    The condition names the pair's ledger as `a`, and its value, whose SQL type is `sql_type`, as `b`. The `offset 0`
    keeps the planner from turning the lookups into a scan.
    """
    template = f"""select found.* from unnest({{}}::int4[], {{}}::{sql_type}[]) as probe (a, b),
                   lateral ({{}} and {condition} offset 0) as found"""
    return sql.SQL(template).format([a for a, _ in pairs], [b for _, b in pairs], rows)
