"""Turns scanned ledgers into batches: the events, storage changes and details of consecutive ledgers, as Polars frames.

A row's `position` orders it within its ledger. It packs three numbers: the transaction, the operation, and the row's
index in the operation. Under a contract filter, the context tables store what
other contracts did in the same operations as the wanted contracts, so that plugins can later be rebuilt.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import overload

import numpy as np
import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.chain.ranges import Span
from lumen_etl.native.jit import Buffer, Ints
from lumen_etl.native.slices import NULL, Slices, address_of, flattened, grouped, new_buffer
from lumen_etl.sources.base import DecodedLedgers, SourceItem
from lumen_etl.sources.operations import OPERATION_ID
from lumen_etl.store.postgres.wire import TIMESTAMP
from lumen_etl.store.schema.tables import CHANGE_CONTEXT, CHANGES, EVENT_CONTEXT, EVENTS, LEDGERS, LIFETIME_CHANGES
from lumen_etl.xdr import records, render, tags
from lumen_etl.xdr.compose import SUCCESS_FLAGS
from lumen_etl.xdr.details.frames import detail_frames
from lumen_etl.xdr.identifiers import contract_addresses
from lumen_etl.xdr.scan import ScannedLedger

MAX_BATCH_ROWS = 80_000
_MAX_BATCH_BYTES = 32 << 20
_MAX_BATCH_LEDGERS = 1_000


@dataclass(frozen=True)
class Batch:
    """The raw inputs of a span of whole ledgers.

    Each frame is in chain order. Events and changes have their raw tables' undecoded columns, and the column `wanted`,
    which is false for a row that is only context: what another contract did in an operation of a wanted contract.
    """

    span: Span
    events: pl.DataFrame
    changes: pl.DataFrame
    headers: Sequence[Header] = ()
    """The ledgers' headers, or nothing if the batch was read back from the database."""
    details: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    """The frame of each detail table, such as `transactions`, by name. One that was not read is left out."""
    contracts: frozenset[str] = frozenset()
    """The contract filter. An empty set means every contract."""
    partly_held: Mapping[str, pl.Expr] = field(default_factory=dict)
    """For each detail table that holds only some of the ledgers and contracts, an expression that is true for those."""
    wasms: Sequence[bytes] = ()
    """The WASM modules that the ledgers uploaded or restored, whatever the contract filter."""
    undiagnosed: Sequence[int] = ()
    """The ledgers for which the source was seen to lack diagnostics, whatever the contract filter."""

    @classmethod
    def of(cls, ledgers: Sequence[ScannedLedger] | DecodedLedgers, contracts: frozenset[str] = frozenset()) -> "Batch":
        """Builds a batch from consecutive ledgers, of which there must be at least one."""
        if isinstance(ledgers, DecodedLedgers):
            span, frames = Span(ledgers.headers[0].sequence, ledgers.headers[-1].sequence), dict(ledgers.frames)
            raw = frames.pop(EVENTS.name), frames.pop(CHANGES.name)
            return cls(span, *raw, ledgers.headers, frames, contracts, wasms=ledgers.wasms)._from_source()
        headers = [ledger.header for ledger in ledgers]
        payloads = [ledger.payload for ledger in ledgers]
        payload = np.concatenate(payloads, out=new_buffer(sum(map(len, payloads))))
        table = np.concatenate([ledger.records for ledger in ledgers])
        ledger_indexes = np.repeat(np.arange(len(ledgers)), [len(ledger.records) for ledger in ledgers])
        # Each record's offset was into its own ledger's payload, and must now be into the joined one.
        table[:, records.PAYLOAD] += np.cumsum([0, *map(len, payloads)])[ledger_indexes]
        order = np.lexsort((table[:, records.POSITION], ledger_indexes))
        is_event = table[order, records.IS_EVENT] == 1
        events, changes = (
            _Records(table[rows], ledger_indexes[rows], headers, payload)
            for rows in (order[is_event], order[~is_event])
        )
        details = [ledger.details for ledger in ledgers if ledger.details]
        frames = detail_frames(headers, details) if details else {}
        span = Span(headers[0].sequence, headers[-1].sequence)
        wasms = [wasm for ledger in ledgers for wasm in ledger.wasms]
        return cls(
            span, events.as_events(), changes.as_changes(), headers, frames, contracts, wasms=wasms
        )._from_source()

    def _from_source(self) -> "Batch":
        """Returns the batch with `undiagnosed` filled in, and then without its idle ledgers."""
        if (ledgers := self.details.get(LEDGERS.name)) is None:
            return self
        undiagnosed = ledgers["ledger"].filter(~ledgers["has_diagnostics"]).to_list()
        return replace(self, undiagnosed=undiagnosed).without_idle_ledgers()

    def without_idle_ledgers(self, keep: pl.Series | None = None) -> "Batch":
        """Returns the batch without the rows of `ledgers` where its filter keeps nothing, except those in `keep`."""
        if not self.contracts or LEDGERS.name not in self.details:
            return self
        frames = {EVENTS.name: self.events, CHANGES.name: self.changes, **self.details}
        ledgers = frames.pop(LEDGERS.name)
        if LIFETIME_CHANGES.name in frames:  # Every filter keeps the lifetimes of WASM, which have no contract.
            frames[LIFETIME_CHANGES.name] = frames[LIFETIME_CHANGES.name].filter(pl.col("contract_id") != "")
        active = pl.concat([*(frame["ledger"] for frame in frames.values()), *([] if keep is None else [keep])])
        kept = ledgers.filter(pl.col("ledger").is_in(active.implode()))
        return replace(self, details={**self.details, LEDGERS.name: kept})

    def frame(self, name: str) -> pl.DataFrame | None:
        """Returns the frame of the raw input with this name, or None if it was not read."""
        return {"events": self.events, "changes": self.changes, **self.details}.get(name)

    def headers_of(self, frames: Iterable[pl.DataFrame]) -> Sequence[Header]:
        """Returns the headers of the ledgers with rows in these frames, and the two ends, which link up the chain."""
        kept = set(self.span).union(*(frame["ledger"].unique().to_list() for frame in frames))
        return [self.headers[ledger - self.span.first] for ledger in sorted(kept)]

    def raw_rows(self) -> dict[str, pl.DataFrame]:
        """Returns the rows to store in each raw table, by name, with the decoded columns added."""
        events, changes = (
            rows if rows["wanted"].all() else rows.filter("wanted") for rows in (self.events, self.changes)
        )
        topics, counts = flattened(events["topics"])
        texts = grouped(render.json_of(topics), counts)
        rows = {
            **self.details,
            EVENTS.name: events.with_columns(
                topic_texts=texts,
                decoded_topics="[" + pl.lit(texts).list.join(",") + "]",
                decoded_value=render.json_of(events["value"]),
            ),
            CHANGES.name: changes.with_columns(
                decoded_key=render.json_of(changes["key"]), decoded_value=render.json_of(changes["value"])
            ),
        }
        for spec, frame in ((EVENT_CONTEXT, self.events), (CHANGE_CONTEXT, self.changes)):
            if not frame["wanted"].all():
                # A context row is stored once under each wanted contract that took part in its operation.
                owners = pl.concat(part.select("contract_id", operation=OPERATION_ID) for part in (events, changes))
                others = frame.filter(~pl.col("wanted")).rename({"contract_id": "actual_contract_id"})
                rows[spec.name] = others.with_columns(operation=OPERATION_ID).join(owners.unique(), on="operation")
        return rows


class _Records:
    """Turns the scanner's records of one kind, either events or storage changes, into a frame.

    A record is a row of integers whose columns `xdr.records` names. It points into a payload, which has the record's
    transaction hash, its contract, and its parts: the XDR of an event's topics and value, or a change's key and value.
    """

    def __init__(self, table: Ints, ledger_indexes: Ints, headers: Sequence[Header], payload: Buffer) -> None:
        """`table` has one record in each row, and `ledger_indexes` has each record's index in `headers`."""
        self._columns = columns = np.ascontiguousarray(table.T)
        starts = columns[records.PAYLOAD] + address_of(payload)
        self._parts = Slices(starts + records.PARTS_OFFSET, starts, payload).fields(columns[records.PARTS])
        self._last_parts = np.cumsum(columns[records.PARTS]) - 1
        tx_hashes = Slices(starts, np.where(columns[records.TX_HASH], 32, NULL), payload)
        contracts = Slices(starts + 32, np.where(columns[records.HAS_CONTRACT], 32, NULL), payload)
        microseconds = np.array([(header.close_time or 0) * 1_000_000 for header in headers])
        self._common_columns = {
            "position": columns[records.POSITION],
            "ledger_closed_at": pl.Series(microseconds[ledger_indexes]).cast(TIMESTAMP),
            "ledger": np.array([header.sequence for header in headers], np.int32)[ledger_indexes],
            "contract_id": contract_addresses(contracts),
            "tx_hash": tx_hashes.binary(),
            "value": self._parts.take(self._last_parts).binary(),
            "wanted": columns[records.WANTED] == 1,
        }

    def _named(self, column: int, values: Sequence[object]) -> pl.Series:
        """Returns what each record's number in a column stands for."""
        return pl.Series(values)[pl.Series(self._columns[column].astype(np.uint32))]

    def as_events(self) -> pl.DataFrame:
        """Returns the records as events. A record's last part is its value, and those before are its topics."""
        counts = self._columns[records.PARTS] - 1
        first_topics = self._parts.take(self._last_parts - counts)
        first_topics.sizes[counts == 0] = NULL
        is_topic = np.ones(len(self._parts), np.bool_)
        is_topic[self._last_parts] = False
        return pl.DataFrame(self._common_columns).with_columns(
            event_type=self._named(records.TYPE, records.EVENT_TYPES),
            in_successful_call=self._named(records.FLAG, SUCCESS_FLAGS),
            event_name=render.to_text(first_topics, tags.SYMBOL, tags.STRING),
            topics=grouped(self._parts.take(is_topic).binary(), counts),
        )

    def as_changes(self) -> pl.DataFrame:
        """Returns the records as storage changes. A record's last two parts are its key and its value."""
        return pl.DataFrame(self._common_columns).with_columns(
            change_type=self._named(records.TYPE, records.CHANGE_TYPES),
            durability=self._named(records.FLAG, records.DURABILITIES),
            key=self._parts.take(self._last_parts - 1).binary(),
        )


@overload
def in_batches(ledgers: Iterable[ScannedLedger]) -> Iterator[list[ScannedLedger]]: ...
@overload
def in_batches(ledgers: Iterable[SourceItem]) -> Iterator[list[ScannedLedger] | DecodedLedgers]: ...
def in_batches(ledgers: Iterable[SourceItem]) -> Iterator[list[ScannedLedger] | DecodedLedgers]:
    """Yields the ledgers in groups, and ends each group once it has enough rows, bytes or ledgers for a batch.

    If reading fails, the ledgers that were read are yielded before the error is raised, so that they can be stored.
    """
    group: list[ScannedLedger] = []
    rows = size = 0
    try:
        for ledger in ledgers:
            if isinstance(ledger, DecodedLedgers):  # A source gives only these, or none of them.
                yield ledger
                continue
            group.append(ledger)
            rows, size = rows + len(ledger.records), size + len(ledger.payload) + sum(map(len, ledger.wasms))
            size += len(ledger.details.payload) if ledger.details else 0
            if rows >= MAX_BATCH_ROWS or size >= _MAX_BATCH_BYTES or len(group) >= _MAX_BATCH_LEDGERS:
                yield group
                group, rows, size = [], 0, 0
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group
