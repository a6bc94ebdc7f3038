"""Compares the rows that a plugin's current code would make with those that are stored, and writes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from psycopg import sql

from lumen_etl.chain.positions import format_id
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline import stored_batches
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.transform.boundaries import BoundaryCheck
from lumen_etl.pipeline.transform.detached import Row, json_rows
from lumen_etl.pipeline.transform.rollups import totals_as_json, totals_of_batch
from lumen_etl.pipeline.transform.runner import Constants, run_plugins
from lumen_etl.runtime.concurrency import CORES
from lumen_etl.store.coverage.records import ALL_LEDGERS, read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database
from lumen_etl.store.rollups.counting import read_inputs
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.kinds import JsonForm
from lumen_etl.store.schema.tables import RAW_TABLES, TableSpec

# These SQL expressions give a stored value the form that `json_rows` gives a new one.
_JSON_FORM_SQL = {JsonForm.DECIMAL: "{}::text", JsonForm.BASE64: "translate(encode({}, 'base64'), chr(10), '')"}


@dataclass
class Preview:
    """How a rebuild would change a table."""

    ledgers: Ranges
    """The ledgers that were compared."""
    counts: Counter[str] = field(default_factory=Counter)
    """The number of rows with each outcome: "added", "removed", "changed" or "unchanged"."""
    examples: dict[str, list[tuple[str, Row, Row]]] = field(default_factory=lambda: defaultdict(list))
    """The first few rows with each outcome, as an id, the old row and the new row. An absent row is empty."""

    def add(self, row_id: str, old: Row, new: Row, max_examples: int) -> None:
        """Counts one row's outcome, and keeps the row as an example if that outcome has too few."""
        if old == new:
            outcome = "unchanged"
        elif old and new:
            outcome = "changed"
        else:
            outcome = "added" if new else "removed"
        self.counts[outcome] += 1
        if self.counts[outcome] <= max_examples:
            self.examples[outcome].append((row_id, old, new))


def preview(
    database: Database, constants: Constants, catalog: Catalog, table: str, span: Span, examples: int
) -> Preview:
    """Builds an append table's rows from the span's stored raw rows, and compares them with the table's stored rows.

    Up to `examples` rows are kept for each outcome. Raises if the plugin fails, or if none of the span is stored.
    """
    spec, plugins, boundaries = catalog.appends[table].spec, catalog.needed_for([table]), BoundaryCheck()

    def build(batch: Batch) -> tuple[Span, list[Row]]:
        if isinstance(result := run_plugins(plugins, batch, constants, boundaries)[table], PluginError):
            raise result
        return batch.span, json_rows(spec, result, spec.id_column)

    with database.connect() as connection:
        scopes = _stored_scopes(connection, spec, span)
        old_spec, found = declared_tables(connection).get(table), Preview(Ranges(scope.span for scope in scopes))
        for scope in (Scope(piece, s.contracts) for s in scopes for piece in s.span.split(database.segment_ledgers)):
            for part, rows in stored_batches.map_batches(build, database, scope, plugins, CORES):
                old = _stored_rows(connection, old_spec, Scope(part, scope.contracts)) if old_spec else iter(())
                before = {_identity(spec, row_id, row): row for row_id, row in old}
                after = {_identity(spec, row.pop(spec.id_column), row): row for row in rows}
                for identity in {**after, **before}:
                    found.add(identity[0], before.get(identity, {}), after.get(identity, {}), examples)
    return found


def preview_rollup(
    database: Database, constants: Constants, catalog: Catalog, table: str, span: Span
) -> tuple[Ranges, list[Row]]:
    """Returns the span's stored ledgers, and the rows that a rollup would have if it counted only those.

    They are not compared with the stored rows, which count other ledgers too.
    """
    rollup = catalog.rollups[table]
    plugins, batches = catalog.needed_for([rollup.source.name]), []
    count = partial(totals_of_batch, catalog, table, constants=constants)
    with database.connect() as connection:
        scopes = _stored_scopes(connection, rollup.source, span)
        for scope in (Scope(piece, s.contracts) for s in scopes for piece in s.span.split(database.segment_ledgers)):
            if rollup.source in RAW_TABLES:
                stored = read_inputs(connection, rollup, scope.of_rows_in(rollup.source), sql.SQL("true"))
                batches += [rollup.count(frames, by_contract=False) for frames in stored]
            else:
                batches += stored_batches.map_batches(count, database, scope, plugins, CORES)
    return Ranges(scope.span for scope in scopes), totals_as_json(rollup, batches)


def _stored_scopes(connection: Connection, spec: TableSpec, span: Span) -> list[Scope]:
    """Returns the parts of the span that a table can be built for. Raises ConfigError if there are none."""
    coverage = read_coverage(connection, spec.raw_table)
    scopes = [scope for part in Ranges([span]) & Ranges([ALL_LEDGERS]) for scope in coverage.scopes(Scope(part))]
    if not scopes:
        raise ConfigError(f"{spec.raw_table} holds none of the ledgers {span}; `lumen-etl status` shows what it holds")
    return scopes


def _identity(spec: TableSpec, row_id: str, row: Row) -> tuple[str, str]:
    """Returns what pairs an old row with a new one: the id of the event or change behind it, and its key as text."""
    return row_id, repr([row.get(name) for name in spec.key])


def in_json_form(column: Column) -> sql.Composed:
    """Returns the SQL that reads a column with amounts as decimal text and bytes as base64."""
    return sql.SQL(_JSON_FORM_SQL.get(column.traits.json_form, "{}")).format(sql.Identifier(column.name))


def _stored_rows(connection: Connection, spec: TableSpec, scope: Scope) -> Iterator[tuple[str, Row]]:
    """Yields the id and the JSON form of each of the table's stored rows in the scope, in chain order."""
    columns = map(in_json_form, spec.columns)
    query = sql.SQL("select {} from {} where {} order by 1, 2").format(
        sql.SQL(", ").join([sql.SQL("ledger, position, contract_id"), *columns]), physical(spec.name), scope.condition
    )
    names = ["contract_id", *(column.name for column in spec.columns)]
    for ledger, position, *values in connection.execute(query):
        yield format_id(ledger, position), dict(zip(names, values, strict=True))
