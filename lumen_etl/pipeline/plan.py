"""Decides which ledgers a job must read from a source, and which it can build from rows that are stored already.

A scope is a span of ledgers and a set of contracts. Coverage is the record of which ledgers a table holds, and a gap
is a range of ledgers that is wanted and not held. The raw tables store events and storage changes, plugins build
append tables from them, and a latest table keeps the newest row for each key of an append table. A table is
*chosen* where `--table` wanted it without its inputs, and is then built straight from a source.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.store.coverage.chosen import read_chosen
from lumen_etl.store.coverage.details import read_detail_coverage
from lumen_etl.store.coverage.groups import contracts_of
from lumen_etl.store.coverage.records import Coverage, read_coverage, split_into_scopes
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.rollups import queue as rollup_queue
from lumen_etl.store.schema.declarations import declared_tables, raw_tables_in
from lumen_etl.store.schema.tables import CHANGES, EVENTS, RAW_TABLES, TableSpec
from lumen_etl.store.write import latest


@dataclass(frozen=True)
class Job:
    """A request that some tables hold a scope."""

    scope: Scope
    tables: frozenset[str]
    """Names of append tables. The name `events` stands for all the raw tables."""
    with_state: bool = True
    """If True, storage changes and the detail tables are needed too, so ledgers that lack them are read again."""
    force: bool = False
    """If True, ledgers that the tables hold already are written again."""
    is_repair: bool = False
    """If True, the stored rows may be damaged, so they are compared by content and not by digest."""
    with_details: bool = True
    """If False, the detail tables are left out. A repair of ledgers that never had them does not add them."""
    with_inputs: bool = True
    """If False, only `tables` are stored, and each raw table among them stands for itself alone."""

    @property
    def chosen(self) -> frozenset[str]:
        """The tables that the job wants without their inputs. It is empty for a job that stores the inputs."""
        return frozenset() if self.with_inputs else self.tables


@dataclass(frozen=True)
class WriteStep:
    """A part of a job in which every ledger needs the same work."""

    scope: Scope
    plugins: frozenset[str]
    """The names of the plugin tables to build."""
    from_source: bool
    """If True, the ledgers are read from a source and the raw tables written too. If False, stored rows are read."""
    raw_tables: frozenset[str] | None = None
    """The only raw tables to write from the source, which may be none. None stands for all of them."""


def _detail_tables(connection: Connection) -> list[TableSpec]:
    return [spec for spec in raw_tables_in(connection) if spec.details]


def gap_jobs(connection: Connection, span: Span, tables: frozenset[str]) -> list[Job]:
    """Returns jobs that fill these tables' gaps in the span.

    Jobs for whole ledgers come first, then those for events alone, then those that only build plugin tables, and
    last those for chosen tables.
    """
    specs = declared_tables(connection)
    jobs = []
    if EVENTS.name in tables:
        for raw in (*_detail_tables(connection), CHANGES, EVENTS):
            jobs += [
                Job(scope, tables, with_state=raw.needs_state)
                for scope in TableStatus.read(connection, raw, span).gap_scopes()
            ]
        jobs = list(dict.fromkeys(jobs))
    tables_by_scope: dict[Scope, set[str]] = defaultdict(set)
    # A latest table also has a gap where ledgers wait to be merged into it. A job for its append table merges them.
    unmerged = [spec for spec in latest.all_latest_tables(specs.values()) if latest.is_queued(connection, [spec], span)]
    append_specs = [spec for spec in specs.values() if not spec.latest_of]
    chosen, chosen_by_scope = read_chosen(connection, span), defaultdict[Scope, set[str]](set)
    for spec in (*append_specs, *unmerged):
        name, is_raw = spec.latest_of or spec.name, spec in RAW_TABLES
        if (EVENTS.name in tables and name in chosen) if is_raw else name in tables:
            status = TableStatus.read(connection, spec, span)
            for scope in () if is_raw else status.gap_scopes():
                tables_by_scope[scope].add(name)
            for scope in status.gap_scopes(is_chosen=True):
                chosen_by_scope[scope].add(name)
    jobs += [Job(scope, frozenset(names)) for scope, names in tables_by_scope.items()]
    for scope, names in chosen_by_scope.items():
        with_state = any(specs[name].needs_state for name in names)
        jobs.append(Job(scope, frozenset(names), with_state, with_inputs=False))
    rollups = [spec.name for spec in rollup_queue.rollups_among(specs.values())]
    if not jobs and rollup_queue.entries(connection, rollups, span):
        jobs.append(Job(Scope(span), frozenset()))  # Every job ends by recounting what is queued for the rollups.
    return jobs


def plan(connection: Connection, catalog: Catalog, job: Job) -> list[WriteStep]:
    """Returns the steps that write what the database lacks of the job, in ledger order.

    Ledgers that the raw tables do not hold are read from a source. For the others, each plugin table that is missing
    or out of date is built from the stored raw rows, or from a source if it is chosen and its inputs are not stored.
    """
    span, contracts = job.scope.span, job.scope.contracts
    raw_coverage = cache(lambda name: read_coverage(connection, name, span))
    plugins = job.tables.intersection(catalog.appends)
    stores_everything = EVENTS.name in job.tables and job.with_inputs
    to_read = Ranges()
    if stores_everything:
        held = Ranges() if job.force else raw_coverage(EVENTS.name).current(EVENTS.code_version, contracts)
        for raw in (CHANGES, *_detail_tables(connection)) if held and job.with_state else ():
            held &= raw_coverage(raw.name).current(raw.code_version, contracts)
        to_read = Ranges([span]) - held
    scopes = [Scope(part, contracts) for part in to_read]
    if contracts and any(catalog.appends[name].mixes_contracts for name in plugins):
        details = read_detail_coverage(connection, _detail_tables(connection), span)
        scopes = [part for scope in scopes for part in _with_stored_contracts(scope, details)]
    chosen = read_chosen(connection, span) if contracts or to_read.size < span.size else {}
    # A write replaces whole ledgers of a table that spans contracts. Where such a table is chosen, it may hold other
    # contracts than the raw tables do, so it gets a step of its own.
    apart = {
        name: Ranges.union(chosen[name].values()) & to_read
        for name in plugins & chosen.keys()
        if contracts and catalog.appends[name].spec.spans_contracts
    }
    steps = [
        WriteStep(Scope(part, scope.contracts), names & plugins, from_source=True)
        for scope in scopes
        for part, names in _by_tables({n: Ranges([scope.span]) - apart.get(n, Ranges()) for n in job.tables})
    ]
    # These are the scopes in which each table is written straight from a source, without its inputs.
    direct = {name: [Scope(part, contracts) for part in ledgers] for name, ledgers in apart.items()}
    direct |= {name: [job.scope] for name in job.chosen - plugins}

    tables_by_scope: dict[Scope, set[str]] = defaultdict(set)
    for name in plugins if to_read.size < span.size else ():
        spec, coverage = catalog.appends[name].spec, read_coverage(connection, name, span)
        stored = list(raw_coverage(spec.raw_table).scopes(job.scope.of_rows_in(spec)))
        if spec.raw_table in chosen and not stores_everything:
            stored = _only_where_wanted(connection, spec, stored, chosen[spec.raw_table], raw_coverage(EVENTS.name))
        for scope in [job.scope] if job.chosen else split_into_scopes(chosen.get(name, {}), contracts):
            lacking = _lacking_inputs(catalog.stored_inputs(name), scope, raw_coverage) - to_read
            direct.setdefault(name, []).extend(Scope(part, scope.contracts) for part in lacking)
        for scope in stored:
            done = Ranges() if job.force else coverage.current(spec.code_version, scope.contracts)
            done |= Ranges(other.span for other in direct.get(name, ()) if _includes(other.contracts, scope.contracts))
            for part in Ranges([scope.span]) - to_read - done:
                tables_by_scope[Scope(part, scope.contracts)].add(name)
    steps += [WriteStep(scope, frozenset(names), from_source=False) for scope, names in tables_by_scope.items()]
    steps += _direct_steps(connection, catalog, direct, force=job.force)
    return sorted(steps, key=lambda step: step.scope.span)


def _includes(contracts: frozenset[str], others: frozenset[str]) -> bool:
    """Returns whether one set of contracts includes another, where an empty set is every contract."""
    return not contracts or bool(others and others <= contracts)


def _by_tables(ledgers_by_table: Mapping[str, Ranges]) -> Iterator[tuple[Span, frozenset[str]]]:
    """Cuts the tables' ledgers wherever the set of tables changes, and yields each span with its tables."""
    return ((scope.span, scope.contracts) for scope in split_into_scopes(ledgers_by_table))


def _lacking_inputs(inputs: list[TableSpec], scope: Scope, coverage_of: Callable[[str], Coverage]) -> Ranges:
    """Returns the ledgers of the scope that at least one of these raw tables does not hold."""
    whole = Ranges([scope.span])
    return Ranges.union(whole - coverage_of(raw.name).current(raw.code_version, scope.contracts) for raw in inputs)


def _only_where_wanted(
    connection: Connection, spec: TableSpec, stored: list[Scope], raw_chosen: Mapping[str, Ranges], events: Coverage
) -> list[Scope]:
    """Returns the `stored` scopes of a table's raw table, less those where only the raw table is wanted.

    `raw_chosen` has the ledgers in which the raw table is chosen, by contract. No table is built without `events`.
    """
    chosen, kept = Ranges.union(raw_chosen.values()), list[Scope]()
    for scope in stored:
        kept += [Scope(part, scope.contracts) for part in Ranges([scope.span]) - chosen]
        for part in Ranges([scope.span]) & chosen:
            for wanted in split_into_scopes(TableStatus.read(connection, spec, part).wanted, scope.contracts):
                kept += events.scopes(wanted)
    return kept


def _direct_steps(
    connection: Connection, catalog: Catalog, scopes_by_table: Mapping[str, list[Scope]], *, force: bool
) -> list[WriteStep]:
    """Returns the steps that write these tables from a source without their inputs, where they are not held yet."""
    missing: dict[frozenset[str], dict[str, Ranges]] = defaultdict(lambda: defaultdict(Ranges))
    specs = {spec.name: spec for spec in catalog.specs} if scopes_by_table else {}
    for name, scopes in scopes_by_table.items():
        for scope in scopes:
            coverage = read_coverage(connection, name, scope.span)
            done = Ranges() if force else coverage.current(specs[name].code_version, scope.contracts)
            parts = [Scope(part, scope.contracts) for part in Ranges([scope.span]) - done]
            if scope.contracts and specs[name].spans_contracts and name in catalog.appends:
                details = read_detail_coverage(connection, _detail_tables(connection), scope.span)
                stored = Coverage([*coverage.entries, *details.entries])
                parts = [widened for part in parts for widened in _with_stored_contracts(part, stored)]
            for part in parts:
                missing[part.contracts][name] |= Ranges([part.span])
    return [
        WriteStep(Scope(span, contracts), names.intersection(catalog.appends), True, names.difference(catalog.appends))
        for contracts, ledgers_by_table in missing.items()
        for span, names in _by_tables(ledgers_by_table)
    ]


def _with_stored_contracts(scope: Scope, coverage: Coverage) -> list[Scope]:
    """Splits a scope under a contract filter, and adds to each part the contracts that are stored there already."""
    stored = list(coverage.scopes(Scope(scope.span)))
    widened = [
        Scope(part.span, part.contracts and contracts_of([*part.coverage_keys, *scope.coverage_keys]))
        for part in stored
    ]
    return widened + [Scope(span, scope.contracts) for span in Ranges([scope.span]) - coverage.stored_for_any]
