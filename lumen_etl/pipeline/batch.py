"""A batch: the events and storage changes of some whole ledgers, as Polars frames."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.chain.positions import INDEX_BITS, LAST_OPERATION, LAST_TRANSACTION, OPERATION_BITS
from lumen_etl.chain.ranges import Span
from lumen_etl.native.jit import Buffer, Ints
from lumen_etl.native.slices import NULL, Slices, address_of, flattened, grouped, new_buffer
from lumen_etl.store.postgres.wire import TIMESTAMP
from lumen_etl.store.schema.tables import CHANGE_CONTEXT, CHANGES, EVENT_CONTEXT, EVENTS
from lumen_etl.xdr import records, render, tags
from lumen_etl.xdr.compose import SUCCESS_FLAGS
from lumen_etl.xdr.identifiers import contract_addresses
from lumen_etl.xdr.scan import ScannedLedger

MAX_BATCH_ROWS = 80_000
_MAX_BATCH_BYTES = 32 << 20
_MAX_BATCH_LEDGERS = 1_000

_SLOT = pl.col("position") // (1 << INDEX_BITS)
TX_INDEX = _SLOT // (1 << OPERATION_BITS)
OP_INDEX = _SLOT % (1 << OPERATION_BITS)
# Null outside an operation: for fees, refunds, upgrades and evictions.
OPERATION_ID = pl.when(TX_INDEX.is_between(1, LAST_TRANSACTION - 1) & (OP_INDEX != LAST_OPERATION)).then(
    pl.col("ledger").cast(pl.Int64) * (1 << 32) + _SLOT
)


@dataclass(frozen=True)
class Batch:
    """Each frame is in chain order, with the raw table's undecoded columns. `wanted` is false for what other
    contracts did in the operations of the wanted ones."""

    span: Span
    events: pl.DataFrame
    changes: pl.DataFrame
    headers: Sequence[Header] = ()

    @classmethod
    def of(cls, ledgers: Sequence[ScannedLedger]) -> "Batch":
        headers = [ledger.header for ledger in ledgers]
        payloads = [ledger.payload for ledger in ledgers]
        payload = np.concatenate(payloads, out=new_buffer(sum(map(len, payloads))))
        table = np.concatenate([ledger.records for ledger in ledgers])
        owner = np.repeat(np.arange(len(ledgers)), [len(ledger.records) for ledger in ledgers])
        table[:, records.PAYLOAD] += np.cumsum([0, *map(len, payloads)])[owner]
        order = np.lexsort((table[:, records.POSITION], owner))
        is_event = table[order, records.IS_EVENT] == 1
        events, changes = (
            _Records(table[rows], owner[rows], headers, payload) for rows in (order[is_event], order[~is_event])
        )
        return cls(Span(headers[0].sequence, headers[-1].sequence), events.as_events(), changes.as_changes(), headers)

    def raw_rows(self) -> dict[str, pl.DataFrame]:
        """The rows of each raw table."""
        events, changes = self.events.filter("wanted"), self.changes.filter("wanted")
        topics, counts = flattened(events["topics"])
        texts = grouped(render.json_of(topics), counts)
        rows = {
            EVENTS.name: events.with_columns(
                topic_texts=texts,
                decoded_topics="[" + texts.list.join(",") + "]",
                decoded_value=render.json_of(events["value"]),
            ),
            CHANGES.name: changes.with_columns(
                decoded_key=render.json_of(changes["key"]), decoded_value=render.json_of(changes["value"])
            ),
        }
        for spec, frame in ((EVENT_CONTEXT, self.events), (CHANGE_CONTEXT, self.changes)):
            if not frame["wanted"].all():
                owners = pl.concat(own.select("contract_id", operation=OPERATION_ID) for own in (events, changes))
                others = frame.filter(~pl.col("wanted")).rename({"contract_id": "actual_contract_id"})
                rows[spec.name] = others.with_columns(operation=OPERATION_ID).join(owners.unique(), on="operation")
        return rows


class _Records:
    """Scanned records of one kind, on their way to a frame."""

    def __init__(self, table: Ints, owner: Ints, headers: Sequence[Header], payload: Buffer) -> None:
        self._columns = columns = np.ascontiguousarray(table.T)
        starts = columns[records.PAYLOAD] + address_of(payload)
        self._parts = Slices(starts + records.PARTS_OFFSET, starts, payload).fields(columns[records.PARTS])
        self._last_parts = np.cumsum(columns[records.PARTS]) - 1
        tx_hashes = Slices(starts, np.where(columns[records.TX_HASH], 32, NULL), payload)
        contracts = Slices(starts + 32, np.where(columns[records.HAS_CONTRACT], 32, NULL), payload)
        microseconds = np.array([(header.close_time or 0) * 1_000_000 for header in headers])
        self._shared = {
            "position": columns[records.POSITION],
            "ledger_closed_at": pl.Series(microseconds[owner]).cast(TIMESTAMP),
            "ledger": np.array([header.sequence for header in headers], np.int32)[owner],
            "contract_id": contract_addresses(contracts),
            "tx_hash": tx_hashes.binary(),
            "value": self._parts.take(self._last_parts).binary(),
            "wanted": columns[records.WANTED] == 1,
        }

    def as_events(self) -> pl.DataFrame:
        counts = self._columns[records.PARTS] - 1
        first_topics = self._parts.take(self._last_parts - counts)
        first_topics.sizes[counts == 0] = NULL
        is_topic = np.ones(len(self._parts), np.bool_)
        is_topic[self._last_parts] = False
        return pl.DataFrame(self._shared).with_columns(
            event_type=pl.Series(records.EVENT_TYPES).gather(self._columns[records.TYPE]),
            in_successful_call=pl.Series(SUCCESS_FLAGS).gather(self._columns[records.FLAG]),
            event_name=render.to_text(first_topics, tags.SYMBOL, tags.STRING),
            topics=grouped(self._parts.take(is_topic).binary(), counts),
        )

    def as_changes(self) -> pl.DataFrame:
        return pl.DataFrame(self._shared).with_columns(
            change_type=pl.Series(records.CHANGE_TYPES).gather(self._columns[records.TYPE]),
            durability=pl.Series(records.DURABILITIES).gather(self._columns[records.FLAG]),
            key=self._parts.take(self._last_parts - 1).binary(),
        )


def in_batches(ledgers: Iterable[ScannedLedger]) -> Iterator[list[ScannedLedger]]:
    """Groups of bounded size. The ledgers that came before an error are passed on before it is raised."""
    group: list[ScannedLedger] = []
    rows = size = 0
    try:
        for ledger in ledgers:
            group.append(ledger)
            rows, size = rows + len(ledger.records), size + len(ledger.payload) + sum(map(len, ledger.wasms))
            if rows >= MAX_BATCH_ROWS or size >= _MAX_BATCH_BYTES or len(group) >= _MAX_BATCH_LEDGERS:
                yield group
                group, rows, size = [], 0, 0
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group
