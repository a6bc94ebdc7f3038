"""Turns ledgers into rows that are ready to send, on every core."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace

from lumen_etl.chain.headers import Header
from lumen_etl.chain.ranges import Span
from lumen_etl.contracts.spec import Code
from lumen_etl.errors import PluginError
from lumen_etl.pipeline import stored
from lumen_etl.pipeline.batch import Batch, in_batches
from lumen_etl.pipeline.interfaces.observations import observations_in
from lumen_etl.pipeline.plugins.catalog import PluginTable
from lumen_etl.pipeline.transform.runner import Constants, run_plugins
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces.contract_versions import Observations
from lumen_etl.store.postgres.database import Database
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.write.loading import EncodedRows
from lumen_etl.xdr.scan import ScannedLedger

# Each thread has a batch in memory, and more of them would only wait for the one connection.
_THREADS = min(CORES, 8)


@dataclass(frozen=True)
class EncodedBatch:
    span: Span
    headers: Sequence[Header]
    rows: dict[str, EncodedRows]
    failures: dict[str, PluginError]
    observations: Observations = field(default_factory=dict)
    codes: Sequence[Code] = ()


@dataclass(frozen=True)
class Encoder:
    database: Database
    constants: Constants
    specs: Sequence[TableSpec]
    """The tables to encode."""
    plugins: Sequence[PluginTable]
    """The plugins to run, which include what those tables are built from."""

    def from_source(
        self, ledgers: Iterable[ScannedLedger], reconcile: Callable[[Batch], Batch] | None = None
    ) -> Generator[EncodedBatch]:
        def encode(group: list[ScannedLedger]) -> EncodedBatch:
            batch = reconcile(Batch.of(group)) if reconcile else Batch.of(group)
            codes = [_read_code(wasm) for ledger in group for wasm in ledger.wasms]
            return replace(self._encode(batch), observations=observations_in(batch), codes=codes)

        return ordered_map(encode, in_batches(ledgers), threads=_THREADS, ahead=_THREADS + 1)

    def from_database(self, scope: Scope, *, use_locators: bool = True) -> Generator[EncodedBatch]:
        return stored.map_batches(self._encode, self.database, scope, self.plugins, _THREADS, use_locators=use_locators)

    def _encode(self, batch: Batch) -> EncodedBatch:
        results = {
            **(batch.raw_rows() if batch.headers else {}),
            **run_plugins(self.plugins, batch, self.constants),
        }
        segment = self.database.segment_of(batch.span.first).first
        rows, failures = {}, {}
        for spec in self.specs:
            result = results.get(spec.name)
            if isinstance(result, PluginError):
                failures[spec.name] = result
            elif result is not None and not result.is_empty():
                rows[spec.name] = EncodedRows.of(spec, result, segment)
        return EncodedBatch(batch.span, batch.headers, rows, failures)


def _read_code(wasm: bytes) -> Code:
    from lumen_etl.contracts.wasm import read_code  # It brings stellar-sdk, which takes a second; uploads are rare.

    return read_code(wasm)
