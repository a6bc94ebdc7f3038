"""Works through the rollups' queue, by counting a segment's stored rows again and correcting the parts that differ.

The package's docstring defines parts and totals. The rows are read under no lock that a writer needs. The corrections
are made under the segment's lock, in *steps* of one short transaction each, so readers see each total at its old or its
new value. Recounting twice does no harm, so a crash loses only time.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

from psycopg import errors, sql

from lumen_etl.chain.ranges import Span
from lumen_etl.errors import PluginError
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database, Lock
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import freezing, locking, queue, statements, writing
from lumen_etl.store.rollups.aggregation import Aggregator, as_json
from lumen_etl.store.rollups.counting import StoredCount
from lumen_etl.store.rollups.totals import Totals
from lumen_etl.store.schema.ddl import names, physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.write import summaries

_PARTS_PER_INSERT = 20_000
_QUICK_ROWS = 20_000
_SETTINGS = "set work_mem = '64MB'; set jit = off; set statement_timeout = 0; set lock_timeout = 0"

# Compares the recounted parts with the stored ones. A part that is gone keeps only its key, and has a null ledger.
_DIFFERENCES = """
select {part_key}, {0}, old.ledger is not null as "$was_stored"
from pg_temp.recounted as new full join (select * from {parts} where {is_live}) as old using ({part_key})
where ({0}) is distinct from ({1})"""


def has_work(connection: Connection, aggregators: Sequence[Aggregator]) -> bool:
    """Returns whether one of these rollups has queued ledgers, and is declared as this process has it."""
    return bool(_queued(connection, aggregators, ALL_LEDGERS))


def recount(
    connection: Connection,
    database: Database,
    aggregators: Sequence[Aggregator],
    span: Span = ALL_LEDGERS,
    *,
    wait: bool,
    only_quick: bool = False,
) -> dict[str, PluginError]:
    """Recounts what is queued in the span for these rollups, newest first. Returns an error for each one that fails.

    Unless it may `wait`, it passes over a rollup that another session is counting. With `only_quick`, it
    passes over a segment that has many rows.
    """
    by_name = {each.spec.name: each for each in aggregators}
    segments = dict.fromkeys(
        (entry.table, database.segment_of(entry.scope.span.first)) for entry in _queued(connection, aggregators, span)
    )
    if segments:
        connection.execute(_SETTINGS)
    failures: dict[str, PluginError] = {}
    for name, segment in segments:
        if only_quick and summaries.row_count(connection, by_name[name].source.name, segment.first) > _QUICK_ROWS:
            continue
        with locking.session_lock(connection, Lock.MERGE, name, wait=wait) as is_locked:
            try:
                if is_locked:
                    _recount_segment(connection, by_name[name], segment)
            except PluginError as error:
                failures[name] = error
            except writing.REFUSALS as error:
                reason = error.diag.message_primary or str(error)
                failures[name] = PluginError(f"PostgreSQL refused the rows of {name} in ledgers {segment}: {reason}")
    return failures


def _queued(connection: Connection, aggregators: Sequence[Aggregator], span: Span) -> list[queue.Entry]:
    """Returns the queue's entries in the span, for those of the rollups that are declared as this process has them."""
    specs = {each.spec.name: each.spec for each in aggregators}
    if not (entries := queue.entries(connection, specs, span)):
        return []
    declared = declared_tables(connection)
    current = {name for name, spec in specs.items() if locking.counts_alike(spec, declared.get(name))}
    return [entry for entry in entries if entry.table in current]


def _recount_segment(connection: Connection, aggregator: Aggregator, segment: Span) -> None:
    """Recounts the contracts that are queued in a segment, and deletes those entries. Hold the rollup's merge lock."""
    spec = aggregator.spec
    if not (entries := queue.entries(connection, [spec.name], segment)):
        return
    contracts = [entry.scope.contracts for entry in entries]
    scope = Scope(segment, frozenset().union(*contracts) if all(contracts) else frozenset())
    # If another process changes the rollup or its source, that change queues every ledger again.
    with suppress(locking.RedeclaredError, errors.UndefinedColumn, errors.UndefinedTable):
        if freezing.thaw(connection, spec, segment):
            scope = Scope(segment)
        count = StoredCount(connection, aggregator, scope)
        count.update()
        with locking.session_lock(connection, Lock.SEGMENT, segment.first):
            count.update()
            with Differences(connection, spec, scope, count) as differences:
                differences.apply()
            with publishing(connection):
                queue.dequeue(connection, [entry.id for entry in entries])


class Differences:
    """The live parts of a scope that differ from a count of its stored rows. The scope's span is one segment.

    Enter it with `with`, under the segment's lock. The differences are in a temporary table until the block ends.
    """

    def __init__(self, connection: Connection, spec: TableSpec, scope: Scope, count: StoredCount) -> None:
        self._connection, self._spec, self._scope, self._count = connection, spec, scope, count
        self.size = 0

    def __enter__(self) -> "Differences":
        spec, connection = self._spec, self._connection
        with connection.transaction():
            self._execute("create temporary table recounted on commit drop as select {columns} from {parts} limit 0")
            for parts in self._count.slices(_PARTS_PER_INSERT):
                insert = self._sql(
                    "insert into pg_temp.recounted select {columns} from {0}", sql.SQL(statements.sent_parts(spec))
                )
                connection.execute(insert, {"parts": as_json(parts)})
            values = [c.name for c in statements.value_columns(spec) if c.name not in statements.part_key(spec)]
            new, old = (sql.SQL(", ").join(sql.Identifier(side, name) for name in values) for side in ("new", "old"))
            differences = self._sql(_DIFFERENCES, new, old)
            self.size = self._execute(
                """create temporary table differences as
                   select (row_number() over (order by {part_key}) - 1) / {0} as "$step", * from ({1}) as found""",
                writing.PARTS_PER_STEP,
                differences,
            )
            if self.size > writing.PARTS_PER_STEP:
                self._execute('create index on pg_temp.differences ("$step"); analyze pg_temp.differences ("$step")')
        return self

    def __exit__(self, *_: object) -> None:
        if not self._connection.closed:
            self._execute("drop table pg_temp.differences")

    def apply(self) -> None:
        """Corrects the parts and the totals. A part that is new is added, and any other has its totals merged anew."""
        spec, connection = self._spec, self._connection
        additions = '(select * from pg_temp.differences where "$step" = %(step)s and not "$was_stored") as added'
        for step in range(math.ceil(self.size / writing.PARTS_PER_STEP)):
            with locking.step(connection, spec):
                parameters = {"step": step, "segment": self._scope.span.first}
                connection.execute(statements.add_parts(spec, additions), parameters, prepare=False)
                changed = self._sql('(select * from pg_temp.differences where "$step" = {0} and "$was_stored")', step)
                delete = (
                    "delete from {parts} where {is_live} and ({part_key}) in (select {part_key} from {0} as changed)"
                )
                if self._execute(delete, changed):
                    kept = self._sql("{0} as changed where ledger is not null", changed)
                    connection.execute(statements.upsert_parts(spec, kept), parameters)
                    for grain in (None, *statements.definition_of(spec).coarser_grains):
                        Totals(spec, changed, grain).merge_anew(connection)

    def _execute(self, template: str, *values: object) -> int:
        """Runs a template of `_sql`, and returns the number of rows that it affected."""
        return self._connection.execute(self._sql(template, *values), prepare=False).rowcount

    def _sql(self, template: str, *values: object) -> sql.Composed:
        """Fills in a template. `{is_live}` is a condition for the scope's live parts. The rest are names."""
        spec, scope = self._spec, self._scope
        is_live = sql.SQL('"$segment" = {} and not "$is_frozen" and {}')
        return sql.SQL(template).format(
            *values,
            parts=physical(statements.parts_name(spec)),
            columns=statements.value_names(spec),
            part_key=names(statements.part_key(spec)),
            is_live=is_live.format(scope.span.first, scope.of_rows_in(spec).contract_condition),
        )
