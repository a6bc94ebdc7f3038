"""Reads batches back from the raw tables, so that a plugin's table can be built without the chain."""

from collections.abc import Iterator, Sequence

import polars as pl
from psycopg import sql

from lumen_etl.pipeline.batch import MAX_BATCH_ROWS, Batch
from lumen_etl.pipeline.catalog import PluginTable
from lumen_etl.ranges import Span
from lumen_etl.store import wire
from lumen_etl.store.database import Connection
from lumen_etl.store.ddl import physical
from lumen_etl.store.scope import Scope
from lumen_etl.store.tables import (
    CHANGE_CONTEXT,
    CHANGES,
    EVENT_CONTEXT,
    EVENTS,
    ORIGIN,
    RAW_CHANGE_COLUMNS,
    RAW_EVENT_COLUMNS,
    Column,
    TableSpec,
)


def batch_spans(connection: Connection, span: Span) -> Iterator[Span]:
    """Cuts part of one segment into spans of about a batch's worth of rows."""
    counts = connection.execute(
        sql.SQL(
            """select ledger, sum(rows) from (select ledger, count(*) as rows from {} where {scope} group by 1
               union all select ledger, count(*) from {} where {scope} group by 1) as counted group by 1 order by 1"""
        ).format(physical(EVENTS.name), physical(CHANGES.name), scope=Scope(span).condition)
    )
    first, rows = span.first, 0
    for ledger, count in counts.fetchall():
        rows += count
        if rows >= MAX_BATCH_ROWS and ledger < span.last:
            yield Span(first, ledger)
            first, rows = ledger + 1, 0
    yield Span(first, span.last)


def read_batch(connection: Connection, scope: Scope, tables: Sequence[PluginTable]) -> Batch:
    """Reads only what `tables` can use."""
    plugins = [table.declared for table in tables]
    with_operations = any(name.startswith("operation_") for plugin in plugins for name in plugin.inputs)

    def wanted_by_plugins(given: str) -> sql.Composable:
        conditions: list[sql.Composable] = [sql.Literal(with_operations)]
        for plugin in (plugin for plugin in plugins if given in plugin.inputs):
            narrowing = {"contract_id": plugin.contracts, "event_name": plugin.event_names if given == "events" else ()}
            parts = [sql.SQL("{} = any({})").format(sql.Identifier(c), list(v)) for c, v in narrowing.items() if v]
            conditions.append(sql.SQL(" and ").join([sql.Literal(True), *parts]))
        return sql.SQL(" or ").join(conditions)

    def read(given: str, spec: TableSpec, context: TableSpec, raw_columns: tuple[Column, ...]) -> pl.DataFrame:
        # In an operation, another indexed contract's rows are in the table, and an unindexed one's in the context.
        rows = sql.SQL("select * from {} where {} and ({})").format(
            physical(spec.name), (Scope(scope.span) if with_operations else scope).condition, wanted_by_plugins(given)
        )
        frame = wire.read_frame(connection, (*ORIGIN, *raw_columns), rows)
        if with_operations:
            rows = sql.SQL("select * from {} where {}").format(physical(context.name), scope.condition)
            others = wire.read_frame(connection, context.stored_columns, rows)
            others = others.with_columns(contract_id="actual_contract_id").select(frame.columns)
            frame = pl.concat([frame, others]).unique(["ledger", "position"])
        wanted = pl.col("contract_id").is_in(list(scope.contracts)) if scope.contracts else pl.lit(True)
        return frame.sort("ledger", "position").with_columns(wanted=wanted)

    return Batch(
        scope.span,
        read("events", EVENTS, EVENT_CONTEXT, RAW_EVENT_COLUMNS),
        read("changes", CHANGES, CHANGE_CONTEXT, RAW_CHANGE_COLUMNS),
    )
