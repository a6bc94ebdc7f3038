"""Works out which ledgers a rollup's totals count, and those of a view over rollups.

Totals outlive retention. So they count more ledgers than the table *holds*, and for those that retention has dropped
there are no headers left to turn a time into a ledger.
"""

from datetime import datetime
from functools import reduce
from operator import and_

from psycopg import sql

from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.plugin.api import ListCoverage
from lumen_etl.store.coverage import headers
from lumen_etl.store.coverage.records import read_pruned, unmerged_ledgers
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.postgres.database import scalar
from lumen_etl.store.rollups.statements import unmeasured_name
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.rollup_specs import BUCKET
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec


def stored_tables_of(reader: Reader, spec: TableSpec) -> list[TableSpec]:
    """Returns the tables that a view reads, directly or through other views. Any other table gives itself."""
    if not isinstance(spec, ViewSpec):
        return [spec]
    sources = (reader.tables()[name] for name in spec.sources if name in reader.tables())
    return [table for source in sources for table in stored_tables_of(reader, source)]


def unmeasured_ledgers(reader: Reader, spec: TableSpec) -> Ranges:
    """Returns the ledgers that retention dropped before a rollup got one of its present measures."""
    return _pruned(reader, unmeasured_name(spec), None)


def _pruned(reader: Reader, name: str, contract: str | None) -> Ranges:
    """Returns what `lumen.pruned` has under a name: for a contract, for EVERY_CONTRACT, or with None for any."""
    pruned = reader.cached(("pruned", name), lambda: read_pruned(reader.connection, name))
    return pruned.stored_for(contract) if contract else pruned.stored_for_any


def _counted(reader: Reader, spec: TableSpec, contract: str | None) -> Ranges:
    """Returns the ledgers that a stored table's rows reflect, for one contract or for all."""
    held = reader.covered(spec, contract)
    if not spec.latest_of:
        return held
    pruned = _pruned(reader, spec.name if spec.rollup else spec.latest_of, contract or EVERY_CONTRACT)
    unmerged = reader.cached(("unmerged", spec.name), lambda: unmerged_ledgers(reader.connection, spec))
    return held | (pruned - unmerged)


def ledgers_between(reader: Reader, spec: TableSpec, since: datetime | None, until: datetime | None) -> Span:
    """Returns the ledgers that can have closed between two times. A time of None leaves that end open.

    Where retention has dropped the headers, the nearest rows of the table's rollups narrow the span instead.
    """
    first, last = headers.ledgers_between(reader.connection, since, until)
    first, last = first or FIRST_LEDGER, LAST_LEDGER if last is None else last
    for rollup in stored_tables_of(reader, spec):
        is_indexed_by_time = rollup.rollup and any(index[0] == BUCKET.name for index in rollup.indexes)
        if not is_indexed_by_time or not _pruned(reader, rollup.name, None) & Ranges([(first, last)]):
            continue
        earlier = "select ledger from {} where bucket < %s and ledger_closed_at < %s order by bucket desc limit 1"
        later = "select ledger from {} where bucket > %s order by bucket limit 1"
        table = physical(rollup.name)
        if since and (ledger := scalar(reader.connection, sql.SQL(earlier).format(table), [since, since])):
            first = max(first, ledger + 1)
        if until and (ledger := scalar(reader.connection, sql.SQL(later).format(table), [until])):
            last = min(last, ledger - 1)
    return Span(first, last)


def coverage_between(
    reader: Reader, spec: TableSpec, contract: str | None, since: datetime | None, until: datetime | None
) -> ListCoverage:
    """Returns whether a rollup, or a view over some, counts every ledger between two times.

    Without `since`, the span starts at the first ledger that is indexed, or that was before retention dropped it.
    """
    tables = stored_tables_of(reader, spec)
    span = ledgers_between(reader, spec, since, until)
    stored = reader.list_coverage(spec.name, contract, span, bounded_below=since is not None)
    if not stored.ledgers or (isinstance(spec, ViewSpec) and spec.error):
        return stored
    first, last = stored.ledgers
    if since is None:
        first = min([first, *(span.first for table in tables for span in _pruned(reader, table.name, None).hull)])
    counted = reduce(and_, (_counted(reader, table, contract) for table in tables))
    return ListCoverage(Span(first, last), not Ranges([(first, last)]) - counted)
