"""Reads batches back from the raw tables, so that a plugin's table can be built without the chain."""

import json
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

import polars as pl
from psycopg import sql

from lumen_etl.chain.positions import LAST_INDEX
from lumen_etl.chain.ranges import Span
from lumen_etl.pipeline.batch import MAX_BATCH_ROWS, OPERATION_ID, Batch
from lumen_etl.pipeline.plugins.catalog import PluginTable
from lumen_etl.plugin.tables import Rule
from lumen_etl.runtime.concurrency import ordered_map
from lumen_etl.store.audit import locator_audit
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.locators import search
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection, Database
from lumen_etl.store.schema.columns import ORIGIN, Column
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.tables import (
    CHANGE_CONTEXT,
    CHANGES,
    EVENT_CONTEXT,
    EVENTS,
    RAW_CHANGE_COLUMNS,
    RAW_EVENT_COLUMNS,
    TableSpec,
)

R = TypeVar("R")

_MAX_PROBES = 200_000
_ROWS_WORTH_A_PROBE = 10
_SMALLEST_SHARE_TO_LOCATE = 1 / 20  # Checking a segment's locators costs about as much as reading this part of it.
_RAW = (("events", EVENTS, EVENT_CONTEXT, RAW_EVENT_COLUMNS), ("changes", CHANGES, CHANGE_CONTEXT, RAW_CHANGE_COLUMNS))
_SESSION = "set jit = off; set max_parallel_workers_per_gather = 0; set work_mem = '64MB'"


def map_batches(
    function: Callable[[Batch], R],
    database: Database,
    scope: Scope,
    tables: Sequence[PluginTable],
    threads: int,
    *,
    use_locators: bool = True,
) -> Generator[R]:
    """Over part of one segment, in order. Only what `tables` can use is read."""
    with database.connect() as connection:
        segment = database.segment_of(scope.span.first)
        reader = _Reader(scope, tables, _locate(connection, segment, scope, tables) if use_locators else None)
        spans = list(reader.spans(connection))
    local, opened = threading.local(), ExitStack()

    def work(span: Span) -> R:
        if not hasattr(local, "connection"):
            local.connection = opened.enter_context(closing(database.connect()))
            local.connection.execute(_SESSION)
        return function(reader.batch(local.connection, span))

    with opened, closing(ordered_map(work, spans, threads=threads, ahead=threads + 1, wait=True)) as results:
        yield from results


def _locate(
    connection: Connection, segment: Span, scope: Scope, tables: Sequence[PluginTable]
) -> list[tuple[int, str]] | None:
    """Each ledger and contract that may have one of the wanted events, if those are few and the locators are sound."""
    rules = [rule for table in tables for rule in table.rules if "events" in rule.inputs]
    if not rules or not all(rule.event_names for rule in rules):
        return None
    # The summaries only weigh the cost, so that damage to them cannot lose a row.
    query = """select coalesce(sum(row_count), 0)::int8, coalesce(max(last_ledger) - min(first_ledger)::int8, 0)
               from lumen.summaries where table_name = %s and segment = %s"""
    ((count, ledgers),) = connection.execute(query, [EVENTS.name, segment.first])
    if scope.span.size < ledgers * _SMALLEST_SHARE_TO_LOCATE:
        return None
    emitters = scope.contracts or _emitters(connection, segment)
    keys = {
        search.topic_key(contract, 0, json.dumps(name, ensure_ascii=False)): contract
        for rule in rules
        for contract in emitters.intersection(rule.contracts or emitters)
        for name in rule.event_names
    }
    if (entries := locator_audit.checked_topic_entries(connection, segment.first, search.prefixes_of(keys))) is None:
        return None
    found = search.ledgers_by_key(entries, keys, segment.first)
    places = {(ledger, keys[key]) for key, ledgers in found.items() for ledger in ledgers}
    return sorted(places) if len(places) <= min(count // _ROWS_WORTH_A_PROBE, _MAX_PROBES) else None


def _emitters(connection: Connection, segment: Span) -> frozenset[str]:
    """The contracts with events in the segment, found by stepping through its index from each to the next."""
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
    def __init__(self, scope: Scope, tables: Sequence[PluginTable], located: list[tuple[int, str]] | None) -> None:
        self._scope, self._located = scope, located
        self._rules = [rule for table in tables for rule in table.rules]
        self._with_operations = [table for table in tables if any(map(_takes_operations, table.rules))]

    def _matching(self, given: str, spec: TableSpec, span: Span) -> sql.Composed:
        conditions: list[sql.Composable] = [sql.Literal(False)]
        for rule in (rule for rule in self._rules if given in rule.inputs):
            narrowing = {"contract_id": rule.contracts, "event_name": rule.event_names if given == "events" else ()}
            parts = [sql.SQL("{} = any({})").format(sql.Identifier(c), list(v)) for c, v in narrowing.items() if v]
            conditions.append(sql.SQL(" and ").join([sql.Literal(True), *parts]))
        rows = sql.SQL("select * from {} where {} and ({})").format(
            physical(spec.name), Scope(span, self._scope.contracts).condition, sql.SQL(" or ").join(conditions)
        )
        if spec != EVENTS or self._located is None:
            return rows
        places = [place for place in self._located if span.first <= place[0] <= span.last]
        return _probes(rows, "ledger = a and contract_id = b", places, "text")

    def spans(self, connection: Connection) -> Iterator[Span]:
        """Of about a batch's worth of rows each."""
        span = self._scope.span
        tables = [self._matching("changes", CHANGES, span)]
        if self._located is not None:
            tables.append(self._matching("events", EVENTS, span))
        elif any("events" in rule.inputs for rule in self._rules):  # Counting them all needs only the index.
            tables.append(sql.SQL("select * from {} where {}").format(physical(EVENTS.name), Scope(span).condition))
        counts: Counter[int] = Counter()
        for rows in tables:
            query = sql.SQL("select ledger, count(*) from ({}) as matching group by 1").format(rows)
            counts.update(dict(connection.execute(query).fetchall()))
        first, size = span.first, 0
        for ledger, count in sorted(counts.items()):
            size += count
            if size >= MAX_BATCH_ROWS and ledger < span.last:
                yield Span(first, ledger)
                first, size = ledger + 1, 0
        yield Span(first, span.last)

    def batch(self, connection: Connection, span: Span) -> Batch:
        frames = [
            wire.read_frame(connection, (*ORIGIN, *columns), self._matching(given, spec, span))
            for given, spec, _, columns in _RAW
        ]
        if self._with_operations:
            operations = self._operations(*frames)
            frames = [
                pl.concat([frame, *self._in_operations(connection, span, operations, *raw[1:])]).unique(
                    ["ledger", "position"]
                )
                for frame, raw in zip(frames, _RAW, strict=True)
            ]
        wanted = pl.col("contract_id").is_in(list(self._scope.contracts)) if self._scope.contracts else pl.lit(True)
        events, changes = (frame.sort("ledger", "position").with_columns(wanted=wanted) for frame in frames)
        return Batch(span, events, changes)

    def _operations(self, events: pl.DataFrame, changes: pl.DataFrame) -> list[tuple[int, int]]:
        """The ledger and first position of each operation that a function will ask about."""
        rules = [rule for table in self._with_operations for rule in table.rules if _takes_operations(rule)]
        if all(rule.event_names for rule in rules) and not any(table.upstream for table in self._with_operations):
            events = events.filter(pl.col("event_name").is_in([name for rule in rules for name in rule.event_names]))
            changes = changes if any("changes" in rule.inputs for rule in rules) else changes.clear()
        first = pl.col("position") // (LAST_INDEX + 1) * (LAST_INDEX + 1)
        places = (frame.filter(OPERATION_ID.is_not_null()).select("ledger", first) for frame in (events, changes))
        return pl.concat(places).unique().sort("ledger", "position").rows()

    def _in_operations(
        self,
        connection: Connection,
        span: Span,
        operations: list[tuple[int, int]],
        spec: TableSpec,
        context: TableSpec,
        columns: tuple[Column, ...],
    ) -> list[pl.DataFrame]:
        """Another indexed contract's rows are in the table, and an unindexed one's in the context."""

        def read(table: TableSpec, scope: Scope, columns: Sequence[Column]) -> pl.DataFrame:
            rows = sql.SQL("select * from {} where {}").format(physical(table.name), scope.condition)
            inside = f"ledger = a and position between b and b + {LAST_INDEX}"
            return wire.read_frame(connection, columns, _probes(rows, inside, operations, "int8"))

        own = read(spec, Scope(span), (*ORIGIN, *columns))
        others = read(context, Scope(span, self._scope.contracts), context.stored_columns)
        return [own, others.with_columns(contract_id="actual_contract_id").select(own.columns)]


def _takes_operations(rule: Rule) -> bool:
    return any(name.startswith("operation_") for name in rule.inputs)


def _probes(rows: sql.Composed, condition: str, pairs: Sequence[tuple[int, object]], kind: str) -> sql.Composed:
    """Runs `rows` for each ledger `a` and value `b`. The offset keeps the planner from scanning instead."""
    template = f"""select found.* from unnest({{}}::int4[], {{}}::{kind}[]) as probe (a, b),
                   lateral ({{}} and {condition} offset 0) as found"""
    return sql.SQL(template).format([a for a, _ in pairs], [b for _, b in pairs], rows)
