"""Works out whether a list can lack a row or a key.

A latest table has the newest row for each key. A key that last changed in a ledger which is not indexed is missing,
unless a snapshot gave the table the chain's whole state at a later ledger, its checkpoint.
"""

from dataclasses import replace
from datetime import UTC, datetime

from lumen_api.filters import Filter
from lumen_api.filters.fields import Operator
from lumen_api.queries import counted_ledgers
from lumen_api.queries.lookups import Lookups, find_creation
from lumen_api.queries.snapshots import SNAPSHOT_HINT, TableSnapshots
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.plugin.api import ListCoverage, OptionalRows
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.schema.rollup_specs import BUCKET, GRAINS
from lumen_etl.store.schema.tables import CALLS, TableSpec

WHOLE_LEDGERS_HINT = (
    "Some ledgers were read with getEvents or by an earlier version, and lack this. `lumen-etl backfill` adds it. "
    "With CONTRACT_IDS over RPC, set STATE_INDEXING=true for the backfill and for the follower."
)
_DIAGNOSTICS_HINT = (
    "The source of some ledgers had no diagnostic events, which give inner calls and errors. "
    "`lumen-etl backfill --force` adds them from a source that has them."
)
_UNMEASURED_HINT = (
    "Retention dropped ledgers {} before a measure was added or changed. `lumen-etl backfill` counts them."
)
_LOWER_BOUNDS = frozenset((column, Operator.AT_LEAST) for column in ("ledger", "ledger_closed_at"))
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_COLUMNS_FROM_DIAGNOSTICS = frozenset(["error", "error_message", "raised_by"])


def optional_rows_of(reader: Reader, spec: TableSpec) -> OptionalRows | None:
    """Returns what a plugin says of the rows that a table gets from optional inputs, or None if it gets none."""
    declared = reader.extensions.of_kind(OptionalRows)
    return next((one for one in declared if one.table == (spec.latest_of or spec.name)), None)


def _needs_optional_inputs(reader: Reader, row_filter: Filter, contract: str | None) -> bool:
    """Returns whether the filter tests a column, or can match a row of this contract, that an optional input gives."""
    if any(column.is_optional and column.name in row_filter.columns for column in row_filter.spec.columns):
        return True
    optional = optional_rows_of(reader, row_filter.spec)
    return optional is not None and optional.can_occur(Lookups(reader), contract, row_filter.party)


def _needs_diagnostics(row_filter: Filter) -> bool:
    """Returns whether the filter can match an inner call, or tests a call's error."""
    if row_filter.spec.name != CALLS.name:
        return False
    is_outermost_only = row_filter.bounds.get(("depth", Operator.AT_MOST)) == 0
    return row_filter.spec == CALLS and (not is_outermost_only or bool(row_filter.columns & _COLUMNS_FROM_DIAGNOSTICS))


def append_coverage(reader: Reader, row_filter: Filter, span: Span) -> ListCoverage:
    """Returns the coverage of a list of an append table, for which the ledgers in `span` were searched."""
    coverage = _coverage_for_all(reader, row_filter, span, row_filter.contracts)
    for tokens in () if coverage.is_complete else row_filter.traded_tokens:
        if (of_tokens := _coverage_for_all(reader, row_filter, span, tokens)).is_complete:
            return of_tokens
    return coverage


def _coverage_for_all(reader: Reader, row_filter: Filter, span: Span, contracts: frozenset[str]) -> ListCoverage:
    """Returns the coverage of the first of the contracts that is incomplete, or else of any. No contracts means all."""
    spec, is_bounded = row_filter.spec, not _LOWER_BOUNDS.isdisjoint(row_filter.bounds)
    for contract in contracts or [None]:
        coverage = reader.list_coverage(spec.name, contract, span, bounded_below=is_bounded)
        lacking, hint = None, WHOLE_LEDGERS_HINT
        if not coverage.is_complete:
            lacking = reader.not_read_whole(spec, contract)
        elif _needs_diagnostics(row_filter):
            lacking, hint = reader.without_diagnostics(contract), _DIAGNOSTICS_HINT
        elif spec.optional_details and _needs_optional_inputs(reader, row_filter, contract):
            lacking = reader.without_optional_inputs(spec, contract)
        if lacking and coverage.ledgers and lacking & Ranges([coverage.ledgers]):
            return replace(coverage, is_complete=False, hint=hint)
        if not coverage.is_complete:
            break
    return coverage


def first_possible_ledger(reader: Reader, spec: TableSpec, contract: str) -> int:
    """Returns a ledger before which the contract can have no row: that of its creation, if a plugin knows it."""
    if contract == EVERY_CONTRACT or (creation := find_creation(reader, contract)) is None:
        return FIRST_LEDGER
    # An asset has events before its contract is deployed, but it has no storage.
    return creation.ledger if creation.has_wasm or spec.needs_state else FIRST_LEDGER


def latest_coverage(reader: Reader, row_filter: Filter, *, since: int = 0, as_of: int | None = None) -> ListCoverage:
    """Returns the coverage of a list of the keys of the filter's contracts, or of every contract's if it names none.

    The list is complete only if every ledger has gone into the table, from the contracts' creation or from a snapshot
    on. `since` is the first ledger that the request's filters allow, and `as_of` the ledger whose values it asks for.
    """
    spec, contracts = row_filter.spec, row_filter.contracts or [EVERY_CONTRACT]
    snapshots, indexed = TableSnapshots(reader, spec), reader.list_coverage(spec.name, None).ledgers
    hint = SNAPSHOT_HINT if as_of is None and any(map(snapshots.would_help, contracts)) else None
    # A snapshot makes up for old ledgers that were not read whole, but not for the newest.
    lacking = Ranges.union(reader.not_read_whole(spec, one) for one in row_filter.contracts or [None])
    if indexed and lacking.span_of(indexed.last):
        hint = WHOLE_LEDGERS_HINT
    if not (newest := max(indexed.last if indexed else 0, *map(snapshots.forgets_until, contracts))):
        return ListCoverage(None, is_complete=False, hint=hint)
    last = newest if as_of is None else as_of
    first_ledgers, is_complete = [], True
    for contract in contracts:
        first, watched = first_possible_ledger(reader, spec, contract), reader.watched(spec, contract)
        if _needs_optional_inputs(reader, row_filter, named := None if contract == EVERY_CONTRACT else contract):
            # Such rows can be older than their contract, as an asset's trustlines are.
            first, watched = FIRST_LEDGER, watched - reader.without_optional_inputs(spec, named)
        if (first := max(first, since)) <= last:
            first_ledgers.append(first)
            # A snapshot does not tell exactly when a key changed, so it cannot answer for changes since a ledger.
            is_complete &= not snapshots.ledgers_needed(contract, first, last, may_skip=since <= FIRST_LEDGER) - watched
    span = Span(min(first_ledgers), last) if first_ledgers else None
    return ListCoverage(span, is_complete, None if is_complete else hint)


def rollup_coverage(reader: Reader, row_filter: Filter) -> ListCoverage:
    """Returns the coverage of a list of a rollup's rows.

    A row's ledger and contract are only those of the newest row that it counts. So a bound on the ledger does not
    narrow what the list needs, and a contract does so only if it is in the key.
    """
    spec, first = row_filter.spec, 0
    assert spec.rollup
    starts = [row_filter.bounds.get((column, Operator.AT_LEAST)) for column in (BUCKET.name, "ledger_closed_at")]
    if spec.rollup.every and any(starts):
        since = max(_EPOCH, *filter(None, starts))
        since -= (since - _EPOCH) % GRAINS[spec.rollup.every]
        first = counted_ledgers.ledgers_between(reader, spec, since, None).first
    coverage = latest_coverage(reader, row_filter if "contract_id" in spec.key else Filter(spec), since=first)
    if not coverage.ledgers:  # Nothing is indexed, or the periods are later than all that is.
        return replace(coverage, is_complete=False)
    contracts: list[str | None] = [*row_filter.contracts] if "contract_id" in spec.key else []
    for contract in contracts or [None]:
        coverage = _with_miscounts(reader, spec, contract, coverage)
    return coverage


def totals_coverage(
    reader: Reader, spec: TableSpec, contract: str | None, since: datetime | None, until: datetime | None
) -> ListCoverage:
    """Returns whether a rollup, or a view over some, counts every row between two times."""
    coverage = counted_ledgers.coverage_between(reader, spec, contract, since, until)
    for table in counted_ledgers.stored_tables_of(reader, spec):
        coverage = _with_miscounts(reader, table, contract, coverage)
    return coverage


def _with_miscounts(reader: Reader, spec: TableSpec, contract: str | None, coverage: ListCoverage) -> ListCoverage:
    """Returns the coverage as incomplete, with a hint, if a rollup counts any of its ledgers only in part."""
    if not (spec.rollup and coverage.ledgers):
        return coverage
    ledgers = Ranges([coverage.ledgers])
    if lacking := counted_ledgers.unmeasured_ledgers(reader, spec) & ledgers:
        return replace(coverage, is_complete=False, hint=_UNMEASURED_HINT.format(lacking))
    counts_inner_calls = spec.latest_of == CALLS.name and ("depth", (0,)) not in spec.rollup.where
    if coverage.is_complete and counts_inner_calls and reader.without_diagnostics(contract) & ledgers:
        return replace(coverage, is_complete=False, hint=_DIAGNOSTICS_HINT)
    return coverage


def view_coverage(reader: Reader, row_filter: Filter, span: Span) -> ListCoverage:
    """Returns the coverage of a list of a plugin view's rows in `span`.

    The view can use any row of a rollup or a latest table under it, so each of those must be complete as a whole.
    """
    coverage = append_coverage(reader, row_filter, span)
    if not coverage.is_complete:
        return coverage
    for table in counted_ledgers.stored_tables_of(reader, row_filter.spec):
        if table.latest_of:
            of_table = rollup_coverage if table.rollup else latest_coverage
            contracts: list[str | None] = [*row_filter.contracts] or [None]
            for source in (of_table(reader, Filter(table, contract=contract)) for contract in contracts):
                if not source.is_complete:
                    return source
    return coverage
