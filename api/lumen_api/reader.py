"""One request's view of the database. What changes only with a write is remembered until the next one."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from lumen_api.caches import ReadCache, WorkerCache
from lumen_api.http.errors import NotFoundError
from lumen_api.http.replies import ListCoverage
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.contracts.timeline import CodePeriod
from lumen_etl.store.coverage.records import ALL_LEDGERS, watched_ledgers
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.interfaces import contract_versions, specs
from lumen_etl.store.postgres.database import Connection, Database, scalar
from lumen_etl.store.read.paging import Pager
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec

T = TypeVar("T")


class Reader:
    def __init__(
        self, connection: Connection, database: Database, memory: WorkerCache, *, hopeful: bool = False
    ) -> None:
        """A `hopeful` one takes what is remembered for current, and its pager puts that to the test."""
        self.connection, self.database, self.memory = connection, database, memory
        self.patience = float("inf")
        """Seconds after which a scan of the feed stops, if that is sooner than usual."""
        self.revision, self._facts = memory.of_revision
        if hopeful and not self._facts.is_full:
            self.pager = Pager(connection, database.segment_ledgers, self._facts, self.revision)
        else:
            self.catch_up()

    def catch_up(self) -> bool:
        """Whether anything has been written since this reader last looked."""
        seen: int = self.revision
        self.revision = int(scalar(self.connection, "select revision from lumen.progress"))
        revision, self._facts = self.memory.of_revision
        if revision != self.revision or self._facts.is_full:
            self._facts = ReadCache()
            self.memory.of_revision = self.revision, self._facts
        self.pager = Pager(self.connection, self.database.segment_ledgers, self._facts)
        return seen != self.revision

    def forget(self) -> None:
        self.memory.of_revision = -1, ReadCache()
        self.catch_up()

    def remembered(self, key: Hashable, work_out: Callable[[], T]) -> T:
        if key not in self._facts:
            self._facts[key] = work_out()
        return self._facts[key]  # type: ignore[no-any-return]

    def count_remembered(self, size: int) -> None:
        """Adds the bytes of large values to the size of what is remembered."""
        self._facts.size += size

    @property
    def tables(self) -> dict[str, TableSpec]:
        """The public ones."""

        def public() -> dict[str, TableSpec]:
            return {name: spec for name, spec in declared_tables(self.connection).items() if spec.public}

        return self.remembered("tables", public)

    def table(self, name: str) -> TableSpec:
        if name not in self.tables:
            raise NotFoundError(f"there is no table {name[:40]}; /v1/tables lists them")
        return self.tables[name]

    def standing(self, spec: TableSpec) -> TableStatus:
        return self.remembered(("standing", spec.name), lambda: TableStatus.read(self.connection, spec))

    def covered(self, spec: TableSpec, contract: str | None) -> Ranges:
        """For that contract, or for every contract."""
        return self.remembered(
            ("covered", spec.name, contract),
            lambda: self.standing(spec).coverage.current(spec.code_version, [contract] if contract else ()),
        )

    def watched(self, spec: TableSpec, contract: str) -> Ranges:
        key = "watched", spec.name, contract
        return self.remembered(key, lambda: watched_ledgers(self.connection, spec, [contract])[contract])

    def extent(
        self, name: str, contract: str | None, span: Span = ALL_LEDGERS, *, bounded_below: bool = False
    ) -> ListCoverage:
        """An end of the span that the caller left open stops where the operator's ranges do."""
        if name not in self.tables or (asked := self.remembered("asked", self._asked)) is None:
            return ListCoverage(None, is_complete=False)
        first = span.first if bounded_below or span.first > ALL_LEDGERS.first else min(asked.first, span.last)
        last = span.last if span.last < ALL_LEDGERS.last else max(asked.last, first)
        if first > last:
            return ListCoverage(None, is_complete=True)
        island = self.covered(self.tables[name], contract).span_of(first)
        return ListCoverage(Span(first, last), island is not None and island.last >= last)

    def _asked(self) -> Span | None:
        spans = list(self.standing(self.tables["events"]).known)
        return Span(spans[0].first, spans[-1].last) if spans else None

    def timeline(self, contract: str) -> list[CodePeriod]:
        key = "timeline", contract
        return self.remembered(key, lambda: contract_versions.timelines(self.connection, [contract]).get(contract, []))

    def spec(self, wasm_hash: str) -> specs.StoredSpec | None:
        with self.memory.specs_lock:
            found = self.memory.specs.get(wasm_hash)
        if found is None and (absence := ("no spec", wasm_hash)) not in self._facts:
            if found := specs.read_spec(self.connection, wasm_hash):
                with self.memory.specs_lock:
                    self.memory.specs[wasm_hash] = found
            else:
                self._facts[absence] = True
        return found
