"""Lets PostgreSQL store a new ledger's first tables while the plugins are still making the others.

A backfill keeps both busy with several batches at once. The follower has only one, so it overlaps that batch's tables.
"""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue

from lumen_etl.chain.ranges import Span
from lumen_etl.pipeline.batch import in_batches
from lumen_etl.pipeline.encoding import EncodedBatch, LedgerGroup, OnTable
from lumen_etl.sources.base import SourceItem, headers_of
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.write.loading import EncodedRows
from lumen_etl.store.write.writer import SegmentWriter

# Early rows hold locks that other writers need. They are taken back if a plugin keeps the writer waiting this long.
_PATIENCE_SECS = 1.0


def writing_early(
    writer: SegmentWriter,
    scope: Scope,
    ledgers: Iterable[SourceItem],
    encode: Callable[[LedgerGroup, OnTable], EncodedBatch],
) -> Generator[EncodedBatch]:
    """Yields the ledgers' encoded batches. If one has the whole scope, the writer gets each table as it is ready."""
    pool = ThreadPoolExecutor(1)
    try:
        for group in in_batches(ledgers):
            if _span_of(group) != scope.span:
                yield encode(group, lambda name, rows: None)
                continue
            ready: SimpleQueue[tuple[str, EncodedRows] | None] = SimpleQueue()
            batch = pool.submit(_encode_into, ready, encode, group)
            while table := _next_table(ready, writer):
                writer.add_early(scope, *table)
            yield batch.result()
    finally:
        pool.shutdown(wait=False)


def _span_of(group: LedgerGroup) -> Span:
    items = group if isinstance(group, list) else [group]
    return Span(headers_of(items[0])[0].sequence, headers_of(items[-1])[-1].sequence)


def _encode_into(
    ready: SimpleQueue[tuple[str, EncodedRows] | None],
    encode: Callable[[LedgerGroup, OnTable], EncodedBatch],
    group: LedgerGroup,
) -> EncodedBatch:
    """Encodes the group, and puts each table's name and rows in the queue. None ends them, even after an error."""
    try:
        return encode(group, lambda name, rows: ready.put((name, rows)))
    finally:
        ready.put(None)


def _next_table(
    ready: SimpleQueue[tuple[str, EncodedRows] | None], writer: SegmentWriter
) -> tuple[str, EncodedRows] | None:
    try:
        return ready.get(timeout=_PATIENCE_SECS)
    except Empty:
        writer.take_back_early_rows()
        return ready.get()
