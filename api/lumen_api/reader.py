"""Gives one request its view of the database, and caches what can change only when the indexer writes.

The database's *revision* is a counter that every write increases. The cache belongs to one revision. *Coverage* is the
record of which ledgers a table holds, and an *interface* is a contract's spec.
"""

from collections.abc import Callable, Hashable
from typing import Self, TypeVar

from lumen_api.caches import ReadCache, WorkerCache
from lumen_api.extensions import Extensions
from lumen_api.http.errors import NotFoundError
from lumen_api.http.replies import ListCoverage
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.contracts.timeline import CodePeriod
from lumen_etl.store.coverage import details
from lumen_etl.store.coverage.records import ALL_LEDGERS, Coverage, read_coverage, watched_ledgers
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.interfaces import contract_versions, specs
from lumen_etl.store.postgres.database import Connection, Database, scalar
from lumen_etl.store.read.paging import Pager
from lumen_etl.store.schema.tables import CALLS, DETAIL_TABLES, EVENTS, TableSpec
from lumen_etl.store.schema.view_declarations import declared_with_views
from lumen_etl.store.schema.view_specs import ViewSpec

T = TypeVar("T")

EnrichmentCounter = Callable[[int, int], None]
"""Takes the numbers of events that were served with and without the field `enriched`."""


def count_nothing(enriched: int, not_enriched: int) -> None:
    """The `EnrichmentCounter` of a process that has no metrics."""


class Reader:
    """A connection together with the worker's cache. Make one with `open`."""

    pager: Pager

    def __init__(
        self,
        connection: Connection,
        database: Database,
        cache: WorkerCache,
        extensions: Extensions,
        count_enriched: EnrichmentCounter,
    ) -> None:
        self.connection, self.database, self.cache, self.count_enriched = connection, database, cache, count_enriched
        self.extensions = extensions
        self.max_scan_secs = float("inf")
        """A scan of the feed stops after this long, if that is sooner than its usual limit."""
        self.revision, self._cached = cache.current

    @classmethod
    def open(
        cls,
        connection: Connection,
        database: Database,
        cache: WorkerCache,
        extensions: Extensions,
        count_enriched: EnrichmentCounter = count_nothing,
        *,
        paging: str | None = None,
    ) -> Self:
        """Returns a reader at the database's current revision.

        If `paging` names an append table, the reader skips the query for the revision. It assumes that the cache is
        current, and its pager checks that in the statement that reads a page of that table.
        """
        reader = cls(connection, database, cache, extensions, count_enriched)
        spec = paging and reader._cached.get("tables", {}).get(paging)
        if spec and not (spec.latest_of or isinstance(spec, ViewSpec) or reader._cached.is_full):
            reader.pager = Pager(connection, database.segment_ledgers, reader._cached, reader.revision)
        else:
            reader.refresh()
        return reader

    def refresh(self) -> bool:
        """Moves to the database's current revision. Returns whether that differs from the one this reader was at."""
        previous: int = self.revision
        self.revision = int(scalar(self.connection, "select revision from lumen.progress"))
        cached_revision, self._cached = self.cache.current
        if cached_revision != self.revision or self._cached.is_full:
            self._cached = ReadCache()
            self.cache.current = self.revision, self._cached
        self.pager = Pager(self.connection, self.database.segment_ledgers, self._cached)
        return previous != self.revision

    def clear_cache(self) -> None:
        """Discards what the worker has cached for this revision, and refreshes."""
        self.cache.current = -1, ReadCache()
        self.refresh()

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns the value that is cached under `key` for this revision, computing it if there is none."""
        if key not in self._cached:
            self._cached[key] = compute()
        return self._cached[key]  # type: ignore[no-any-return]

    def add_cached_bytes(self, size: int) -> None:
        """Adds to the cache's estimated size. Call it after caching a collection whose items are large."""
        self._cached.size += size

    def tables(self) -> dict[str, TableSpec]:
        """Returns the table specs of the public tables, by name."""

        def read_public() -> dict[str, TableSpec]:
            declared = declared_with_views(self.connection).values()
            return {spec.name: self.extensions.with_filter_rules(spec) for spec in declared if spec.public}

        return self.cached("tables", read_public)

    def table(self, name: str) -> TableSpec:
        """Returns the table spec of a public table, or raises `NotFoundError`."""
        if name not in (tables := self.tables()):
            raise NotFoundError(f"there is no table {name[:40]}; /v1/tables lists them")
        return tables[name]

    def has_detail_table(self, name: str) -> bool:
        """Returns whether a table such as `trades` is the built-in one. An older plugin's table can have its name."""
        return name in self.tables() and name in self.tables()[name].details

    def status(self, spec: TableSpec) -> TableStatus:
        """Returns which of the table's ledgers are wanted, held and missing."""
        return self.cached(("status", spec.name), lambda: TableStatus.read(self.connection, spec))

    def covered(self, spec: TableSpec, contract: str | None) -> Ranges:
        """Returns the ledgers that the table holds for `contract`, or for every contract if that is None."""
        return self.cached(
            ("covered", spec.name, contract),
            lambda: self.status(spec).coverage.current(spec.code_version, [contract] if contract else ()),
        )

    def watched(self, spec: TableSpec, contract: str) -> Ranges:
        """Returns the ledgers that have gone into the table for this contract, even if retention has dropped them."""
        if isinstance(spec, ViewSpec):
            return self.covered(spec, contract)
        key = "watched", spec.name, contract
        return self.cached(key, lambda: watched_ledgers(self.connection, spec, [contract])[contract])

    def without_optional_inputs(self, spec: TableSpec, contract: str | None) -> Ranges:
        """Returns the ledgers whose events were indexed without the table's optional inputs.

        They are those of one contract, or of any if `contract` is None.
        """

        def read() -> Ranges:
            missing, key = Ranges(), contract or EVERY_CONTRACT
            for raw in (raw for raw in DETAIL_TABLES if raw.name in spec.optional_details):
                missing |= self.watched(EVENTS, key) - self.watched(raw, key)
                if contract is None:
                    stored = read_coverage(self.connection, raw.name).stored_for_any
                    missing |= self.status(EVENTS).coverage.stored_for_any - stored
            return missing - self._built_from_source(spec, contract) if spec.needs_state else missing

        return self.cached(("without optional inputs", spec.name, contract), read)

    def not_read_whole(self, spec: TableSpec, contract: str | None) -> Ranges:
        """Returns the ledgers whose events are stored without the raw table that this table needs.

        They were read with `getEvents`, or by a version that had no detail tables. They are those of one contract, or
        of any if `contract` is None.
        """

        def stored(coverage: Coverage) -> Ranges:
            return coverage.stored_for(contract) if contract else coverage.stored_for_any

        if spec.raw_table == EVENTS.name:
            return Ranges()
        raw = self.cached(("coverage", spec.raw_table), lambda: read_coverage(self.connection, spec.raw_table))
        return stored(self.status(EVENTS).coverage) - stored(raw) - self._built_from_source(spec, contract)

    def _built_from_source(self, spec: TableSpec, contract: str | None) -> Ranges:
        """Returns the ledgers in which the table was built from inputs that are not stored, as under `--table`."""
        coverage = self.status(spec).coverage.by_origin(from_source=True)
        return coverage.stored_for(contract) if contract else coverage.stored_for_any

    def without_diagnostics(self, contract: str | None) -> Ranges:
        """Returns the ledgers in which `calls` may lack inner calls and errors, of one contract or else of any."""
        return details.without_diagnostics(self.status(CALLS).coverage, [contract] if contract else ())

    def list_coverage(
        self, name: str, contract: str | None, span: Span = ALL_LEDGERS, *, bounded_below: bool = False
    ) -> ListCoverage:
        """Returns the ledgers that a list of the table's rows is about, and whether the table holds them all.

        An end of `span` that the caller left open stops where the indexer's ranges do. `bounded_below` says that the
        caller chose the start, even if it is the first ledger of all.
        """
        tables = self.tables()
        if name not in tables or (known := self.cached("known span", self._known_span)) is None:
            return ListCoverage(None, is_complete=False)
        first = span.first if bounded_below or span.first > ALL_LEDGERS.first else min(known.first, span.last)
        last = span.last if span.last < ALL_LEDGERS.last else max(known.last, first)
        if first > last:
            return ListCoverage(None, is_complete=True)
        held = self.covered(tables[name], contract).span_of(first)
        return ListCoverage(Span(first, last), held is not None and held.last >= last)

    def _known_span(self) -> Span | None:
        """Returns the span from the first to the last ledger that is wanted or stored of any table, if there is any."""
        return next(iter(self.status(self.tables()["events"]).extent), None)

    def timeline(self, contract: str) -> list[CodePeriod]:
        """Returns which code the contract ran in which period, oldest first."""
        key = "timeline", contract
        return self.cached(key, lambda: contract_versions.timelines(self.connection, [contract]).get(contract, []))

    def spec(self, wasm_hash: str) -> specs.StoredSpec | None:
        """Returns the stored interface of the WASM with this hash, or None if it has not been fetched.

        An interface never changes, so it stays cached across revisions. Its absence is cached for this revision only.
        """
        with self.cache.specs_lock:
            found = self.cache.specs.get(wasm_hash)
        if found is None and (absence := ("no spec", wasm_hash)) not in self._cached:
            if found := specs.read_spec(self.connection, wasm_hash):
                with self.cache.specs_lock:
                    self.cache.specs[wasm_hash] = found
            else:
                self._cached[absence] = True
        return found
