"""Runs the plugins on batches of ledgers and encodes the rows for PostgreSQL's binary COPY, on several threads.

An observation is a place where a contract's code was seen.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.chain.ranges import Span
from lumen_etl.contracts.spec import Code
from lumen_etl.errors import PluginError
from lumen_etl.pipeline import stored_batches
from lumen_etl.pipeline.batch import Batch, in_batches
from lumen_etl.pipeline.interfaces.observations import observations_in
from lumen_etl.pipeline.plugins.catalog import PluginTable
from lumen_etl.pipeline.raw_inputs import DETAIL_INPUTS
from lumen_etl.pipeline.stored_details import diagnostics_seen
from lumen_etl.pipeline.transform.boundaries import BoundaryCheck
from lumen_etl.pipeline.transform.runner import Constants, run_each
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.sources.base import DecodedLedgers, SourceItem
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces.contract_versions import Observations
from lumen_etl.store.postgres.database import Database
from lumen_etl.store.rollups.aggregation import Aggregator
from lumen_etl.store.rollups.writing import CountedParts, count_batch
from lumen_etl.store.schema.tables import DETAIL_TABLES, EVENTS, LEDGERS, RAW_TABLES, TableSpec
from lumen_etl.store.write.loading import EncodedRows
from lumen_etl.xdr.scan import ScannedLedger

# Each thread has a batch in memory, and more of them would only wait for the one connection.
_THREADS = min(CORES, 8)

LedgerGroup = list[ScannedLedger] | DecodedLedgers
"""The ledgers of one batch."""
OnTable = Callable[[str, EncodedRows], None]
"""Is called with the name and the rows of each table of a batch, as soon as they are encoded."""


@dataclass(frozen=True)
class EncodedBatch:
    """Everything that the writer stores for one batch of ledgers."""

    span: Span
    headers: Sequence[Header]
    rows: dict[str, EncodedRows]
    """The rows of each table that has any, by name."""
    failures: dict[str, PluginError]
    """The error of each table whose plugin failed, by name."""
    observations: Observations = field(default_factory=dict)
    codes: Sequence[Code] = ()
    """The contract code that was uploaded in these ledgers."""
    diagnostics: dict[int, bool] = field(default_factory=dict)
    """Whether the source had diagnostics, for each ledger that shows it."""
    headers_to_store: Sequence[Header] = ()
    rollup_parts: CountedParts = field(default_factory=dict)


@dataclass(frozen=True)
class Encoder:
    """Produces encoded batches for a set of tables, in ledger order, from a source or from stored raw rows."""

    database: Database
    constants: Constants
    specs: Sequence[TableSpec]
    """The tables to encode."""
    plugins: Sequence[PluginTable]
    """The plugin tables to compute: those in `specs`, and the ones that they are built from."""
    stores_inputs: bool = True
    """If False, the plugins get all that a source gives, and not only the raw tables in `specs`."""
    rollups: Sequence[Aggregator] = ()
    """The rollups for which to count the rows."""
    boundaries: BoundaryCheck | None = None

    @property
    def details_needed(self) -> frozenset[str]:
        """The names of the detail tables that a source must give for these tables."""
        taken = (
            set() if self.stores_inputs else {name for table in self.plugins for name in table.spec.optional_details}
        )
        # Details that are stored, or that a table cannot do without, are reconciled with each other. So is `ledgers`.
        if LEDGERS.name in taken or any(spec.details for spec in self.specs):
            return DETAIL_INPUTS
        return frozenset(taken)

    def from_source(
        self,
        ledgers: Iterable[SourceItem],
        contracts: frozenset[str] = frozenset(),
        reconcilers: Sequence[Callable[[Batch], Batch]] = (),
    ) -> Generator[EncodedBatch]:
        """Yields the encoded batches of ledgers that were scanned for these contracts.

        The `reconcilers` may alter each batch before the plugins see it.
        """
        encode = partial(self.encode_ledgers, contracts=contracts, reconcilers=reconcilers)
        return ordered_map(encode, in_batches(ledgers), threads=_THREADS, ahead=_THREADS + 1)

    def encode_ledgers(
        self,
        group: LedgerGroup,
        on_table: OnTable | None = None,
        *,
        contracts: frozenset[str],
        reconcilers: Sequence[Callable[[Batch], Batch]],
    ) -> EncodedBatch:
        """Returns one batch of `from_source`."""
        stored = {spec.name for spec in DETAIL_TABLES if spec in self.specs or not self.stores_inputs}
        batch = Batch.of(group, contracts)
        diagnostics = diagnostics_seen(batch)
        # A plugin gets only the details that are stored, so that a rebuild gives it the same.
        batch = replace(batch, details={name: rows for name, rows in batch.details.items() if name in stored})
        for reconcile in reconcilers:
            batch = reconcile(batch)
        encoded = self._encode(batch, on_table)
        if not self._has_raw_tables:  # Contracts' interfaces serve only to decode raw rows.
            return encoded
        codes = [_read_code(wasm) for wasm in batch.wasms]
        return replace(encoded, observations=observations_in(batch), codes=codes, diagnostics=diagnostics)

    @property
    def _has_raw_tables(self) -> bool:
        return any(spec in RAW_TABLES for spec in self.specs)

    def from_database(self, scope: Scope, *, use_locators: bool = True) -> Generator[EncodedBatch]:
        """Yields the plugin tables' encoded batches, built from the stored raw rows of a scope within one segment.

        Locators are an index that finds the ledgers with the events that the plugins want. With `use_locators` off,
        every ledger is searched instead.
        """
        return stored_batches.map_batches(
            self._encode, self.database, scope, self.plugins, _THREADS, use_locators=use_locators
        )

    def _encode(self, batch: Batch, on_table: OnTable | None = None) -> EncodedBatch:
        """Runs the plugins and encodes the rows. Only a batch from a source has headers, and gives raw rows too."""
        raw = batch.raw_rows() if batch.headers and self._has_raw_tables else {}
        specs, segment = {spec.name: spec for spec in self.specs}, self.database.segment_of(batch.span.first).first
        # A plugin's table has the name of a detail table in a database where it had that name first.
        plugin_names = {table.spec.name for table in self.plugins}
        raw_results = ((name, frame) for name, frame in raw.items() if name not in plugin_names)
        results: dict[str, pl.DataFrame | PluginError] = {}
        rows, failures, frames = {}, {}, []
        for name, result in chain(raw_results, run_each(self.plugins, batch, self.constants, self.boundaries)):
            results[name] = result
            if name not in specs:
                continue
            if isinstance(result, PluginError):
                failures[name] = result
            elif not result.is_empty():
                rows[name] = EncodedRows.of(specs[name], result, segment)
                frames += [] if specs[name] == LEDGERS else [result]
                if on_table:
                    on_table(name, rows[name])
        is_sparse = bool(batch.contracts) or EVENTS not in self.specs
        kept = batch.headers_of(frames) if is_sparse and batch.headers else batch.headers
        parts = count_batch(self.rollups, results)
        return EncodedBatch(batch.span, batch.headers, rows, failures, headers_to_store=kept, rollup_parts=parts)


def _read_code(wasm: bytes) -> Code:
    # The import is late because it loads stellar-sdk, which takes a second, and few ledgers upload code.
    from lumen_etl.contracts.wasm import read_code

    return read_code(wasm)
