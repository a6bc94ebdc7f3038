"""Implements Stellar RPC's methods for the dev network, with the limits and error messages of RPC 23 to 30."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec
import pybase64
from stellar_sdk import xdr
from xdrlib3 import Unpacker

from lumen_etl.chain.addresses import is_contract
from lumen_etl.chain.headers import Header
from lumen_etl.chain.positions import format_id
from lumen_etl.pipeline.batch import Batch
from lumen_etl.testing.chain import Ledgers
from lumen_etl.testing.node_order import in_node_order
from lumen_etl.testing.rpc_state import Function, State
from lumen_etl.xdr.scan import ScannedLedger, Scanner

Json = dict[str, Any]

INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS, INTERNAL_ERROR = -32600, -32601, -32602, -32603
SCAN_WINDOW = 10_000
_MAX_EVENTS, _MAX_LEDGERS, _MAX_KEYS = 10_000, 200, 200
_MAX_HEALTHY_LATENCY_SECS = 30
_SUCCESS_FLAG = "inSuccessfulContractCall"


class RpcFault(Exception):
    """A JSON-RPC error to answer with."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Pagination(msgspec.Struct):
    cursor: str = ""
    limit: int = 0


class _Filter(msgspec.Struct, rename="camel"):
    type: str = ""
    contract_ids: list[str] = []
    topics: list[list[str]] = []


class _Query(msgspec.Struct, rename="camel"):
    start_ledger: int = 0
    end_ledger: int = 0
    filters: list[_Filter] | None = None
    keys: list[bytes] = []
    transaction: str = ""
    pagination: _Pagination = msgspec.field(default_factory=_Pagination)


class History:
    """Some ledgers, with caches of their headers, their events and the state that they lead to."""

    def __init__(self, ledgers: Ledgers) -> None:
        self.ledgers = ledgers
        self.state = State(ledgers)
        self._scanner, self._lock = Scanner(), threading.Lock()
        self.header: Callable[[int], Header] = lru_cache(20_000)(self._header)
        self.events: Callable[[int], list[Json]] = lru_cache(200)(self._events)

    def _scan(self, sequence: int) -> ScannedLedger:
        with self._lock:
            return self._scanner.scan_one(self.ledgers.meta(sequence))

    def _header(self, sequence: int) -> Header:
        entry = xdr.LedgerHeaderHistoryEntry.from_xdr_bytes(header_entry(self.ledgers.meta(sequence)))
        header = entry.header
        time = header.scp_value.close_time.time_point.uint64
        return Header(sequence, time, entry.hash.hash, header.previous_ledger_hash.hash, header.ledger_version.uint32)

    def _events(self, sequence: int) -> list[Json]:
        """Returns one ledger's events in the JSON shape of `getEvents`."""
        scanned = self._scan(sequence)
        if not len(scanned.records):
            return []
        closed_at = datetime.fromtimestamp(scanned.header.close_time or 0, UTC)
        return [
            {
                "type": row["event_type"],
                "ledger": sequence,
                "ledgerClosedAt": closed_at,
                "contractId": row["contract_id"],
                "id": format_id(sequence, row["position"]),
                "operationIndex": row["position"] >> 31 & 0xFFF,
                "transactionIndex": row["position"] >> 43,
                "txHash": row["tx_hash"].hex(),
                _SUCCESS_FLAG: row["in_successful_call"],
                **(
                    {"topic": [pybase64.b64encode_as_string(topic) for topic in row["topics"]]} if row["topics"] else {}
                ),
                "value": row["value"],
            }
            for row in Batch.of([scanned]).events.drop("ledger_closed_at").iter_rows(named=True)
        ]


def header_entry(meta: bytes) -> bytes:
    """Returns the XDR of the LedgerHeaderHistoryEntry inside a LedgerCloseMeta."""
    unpacker = Unpacker(meta[:4096])
    if unpacker.unpack_int():
        xdr.LedgerCloseMetaExt.unpack(unpacker)
    start = unpacker.get_position()
    xdr.LedgerHeaderHistoryEntry.unpack(unpacker)
    return meta[start : unpacker.get_position()]


@dataclass(frozen=True)
class Node:
    """One simulated server, which has the ledgers from `oldest` to `latest`."""

    history: History = field(repr=False)
    oldest: int
    latest: int
    retention: int
    functions: Mapping[tuple[str, str], Function]
    seed: int | None
    sends_success_flag: bool
    max_response_bytes: int | None
    latency_secs: int

    def call(self, method: str, params: Any) -> Json:
        """Answers one JSON-RPC call with its result, or raises RpcFault."""
        with_params: dict[str, Callable[[_Query], Json]] = {
            "getEvents": self._get_events,
            "getLedgers": self._get_ledgers,
            "getLedgerEntries": self._get_ledger_entries,
            "simulateTransaction": lambda query: self.history.state.simulate(
                query.transaction, self.functions, self.latest
            ),
        }
        plain = {
            "getHealth": self._get_health,
            "getNetwork": self._get_network,
            "getLatestLedger": self._get_latest_ledger,
        }
        if method in plain:
            return plain[method]()
        if method not in with_params:
            raise RpcFault(NO_SUCH_METHOD, "method not found")
        try:
            return with_params[method](msgspec.convert(_without_nulls(params or {}), _Query))
        except msgspec.ValidationError as error:
            raise RpcFault(INVALID_PARAMS, f"invalid parameters: {error}") from None

    def _bounds(self, time_type: Callable[[Any], Any]) -> Json:
        """Returns the fields that give the node's range. `time_type` is str or int, since the real methods differ."""
        return {
            "latestLedger": self.latest,
            "oldestLedger": self.oldest,
            "latestLedgerCloseTime": time_type(self.history.header(self.latest).close_time),
            "oldestLedgerCloseTime": time_type(self.history.header(self.oldest).close_time),
        }

    def _get_health(self) -> Json:
        stale = f"latency ({self.latency_secs}s) since last known ledger closed is too high"
        stale += f" (>{_MAX_HEALTHY_LATENCY_SECS}s)"
        _require(self.latency_secs <= _MAX_HEALTHY_LATENCY_SECS, INTERNAL_ERROR, stale)
        return {"status": "healthy", "ledgerRetentionWindow": self.retention, **self._bounds(str)}

    def _get_network(self) -> Json:
        return {
            "passphrase": self.history.ledgers.network.passphrase,
            "protocolVersion": self.history.header(self.latest).protocol,
        }

    def _get_latest_ledger(self) -> Json:
        ledger = self._ledger(self.latest)
        return {
            "id": ledger["hash"],
            "sequence": self.latest,
            "protocolVersion": self.history.header(self.latest).protocol,
            "closeTime": ledger["ledgerCloseTime"],
            "headerXdr": ledger["headerXdr"][32:-4],
            "metadataXdr": ledger["metadataXdr"],
        }

    def _ledger(self, sequence: int) -> Json:
        header, meta = self.history.header(sequence), self.history.ledgers.meta(sequence)
        return {
            "hash": (header.hash or b"").hex(),
            "sequence": sequence,
            "ledgerCloseTime": str(header.close_time),
            "headerXdr": header_entry(meta),
            "metadataXdr": msgspec.Raw(b'"' + pybase64.b64encode(in_node_order(meta, self.seed)) + b'"'),
        }

    def _get_ledgers(self, query: _Query) -> Json:
        start, (cursor, limit) = query.start_ledger, msgspec.structs.astuple(query.pagination)
        in_range = f"must be between the oldest ledger: {self.oldest} and the latest ledger: {self.latest}"
        in_range += " for this rpc instance"
        _require(
            not (start and cursor), INVALID_REQUEST, f"startLedger ({start}) and cursor ({cursor}) cannot both be set"
        )
        _require(limit <= _MAX_LEDGERS, INVALID_REQUEST, f"limit must not exceed {_MAX_LEDGERS}")
        if cursor:
            start = int(cursor) + 1 if cursor.isdecimal() else 0
            _require(self.oldest <= start <= self.latest, INVALID_PARAMS, f"cursor ('{cursor}') {in_range}")
        _require(self.oldest <= start <= self.latest, INVALID_REQUEST, f"start ledger ({start}) {in_range}")
        last = min(start + (limit or 50) - 1, self.latest)
        ledgers, _ = self._page(map(self._ledger, range(start, last + 1)), _MAX_LEDGERS)
        return {"ledgers": ledgers, "cursor": str(ledgers[-1]["sequence"]), **self._bounds(int)}

    def _page(self, items: Iterable[Json], limit: int) -> tuple[list[Json], bool]:
        """Returns the items that fit in a reply, and whether the page is full. The first fits whatever its size."""
        page: list[Json] = []
        size = 0
        for item in items:
            if self.max_response_bytes:
                size += len(msgspec.json.encode(item))
                if page and size > self.max_response_bytes:
                    return page, True
            page.append(item)
            if len(page) == limit:
                return page, True
        return page, False

    def _get_ledger_entries(self, query: _Query) -> Json:
        too_many = f"key count ({len(query.keys)}) exceeds maximum supported ({_MAX_KEYS})"
        _require(len(query.keys) <= _MAX_KEYS, INVALID_PARAMS, too_many)
        try:
            keys = [xdr.LedgerKey.from_xdr_bytes(key) for key in query.keys]
        except (ValueError, EOFError):
            raise RpcFault(INVALID_PARAMS, "cannot unmarshal key") from None
        _require(not any(key.ttl for key in keys), INVALID_PARAMS, "ledger ttl entries cannot be queried directly")
        latest = self.history.ledgers.latest  # A lagging node's state is not kept.
        return {"entries": self.history.state.entries(keys, latest), "latestLedger": latest}

    def _get_events(self, query: _Query) -> Json:
        cursor, limit, filters = query.pagination.cursor, query.pagination.limit or 100, query.filters or []
        if cursor:
            _require(
                not query.start_ledger and not query.end_ledger,
                INVALID_PARAMS,
                "ledger ranges and cursor cannot both be set",
            )
            _require(re.fullmatch(r"\d{19}-\d{10}", cursor), INVALID_PARAMS, f"invalid event id {cursor}")
        else:
            _require(query.start_ledger > 0, INVALID_PARAMS, "startLedger must be positive")
        _require(limit <= _MAX_EVENTS, INVALID_PARAMS, f"limit must not exceed {_MAX_EVENTS}")
        _check_filters(filters)
        start = int(cursor[:19]) >> 32 if cursor else query.start_ledger
        in_range = f"startLedger must be within the ledger range: {self.oldest} - {self.latest}"
        _require(self.oldest <= start <= self.latest, INVALID_REQUEST, in_range)
        end = min(start + SCAN_WINDOW, self.latest + 1, query.end_ledger or self.latest + 1)
        unread = (event for event in self._matching(range(start, end), filters) if event["id"] > cursor)
        events, is_full = self._page(unread, limit)
        next_cursor = events[-1]["id"] if is_full else f"{(end << 32) - 1:019d}-4294967295"
        return {"events": events, "cursor": next_cursor, **self._bounds(str)}

    def _matching(self, sequences: range, filters: list[_Filter]) -> Iterator[Json]:
        for sequence in sequences:
            for event in self.history.events(sequence):
                if not filters or any(_matches(event, one) for one in filters):
                    yield event if self.sends_success_flag else {k: v for k, v in event.items() if k != _SUCCESS_FLAG}


def _without_nulls(value: Any) -> Any:
    """Removes the null fields from JSON, since the real server reads a null as an absent field."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _require(condition: object, code: int, message: str) -> None:
    if not condition:
        raise RpcFault(code, message)


def _check_filters(filters: list[_Filter]) -> None:
    """Raises the real server's error for the first filter of `getEvents` that breaks one of its limits."""
    _require(len(filters) <= 5, INVALID_PARAMS, "maximum 5 filters per request")
    for number, one in enumerate(filters, 1):
        problems = [
            *(
                ["filter type invalid: if set, type must be either 'system' or 'contract'"]
                * bool(set(one.type.split(",")) - {"", "system", "contract"})
            ),
            *(["maximum 5 contract IDs per filter"] * (len(one.contract_ids) > 5)),
            *(["maximum 5 topics per filter"] * (len(one.topics) > 5)),
            *(
                f"contract ID {n} invalid"
                for n, contract in enumerate(one.contract_ids, 1)
                if not is_contract(contract)
            ),
            *(
                f"topic {n} invalid: topic cannot have more than 4 segments"
                for n, pattern in enumerate(one.topics, 1)
                if len(pattern) - (pattern[-1:] == ["**"]) > 4
            ),
        ]
        if problems:
            raise RpcFault(INVALID_PARAMS, f"filter {number} invalid: {problems[0]}")


def _matches(event: Json, one: _Filter) -> bool:
    return (
        (not one.type or event["type"] in one.type.split(","))
        and (not one.contract_ids or event["contractId"] in one.contract_ids)
        and (not one.topics or any(_fits(event.get("topic", []), pattern) for pattern in one.topics))
    )


def _fits(topics: list[str], pattern: list[str]) -> bool:
    """Tells whether topics match a filter's pattern, in which `*` is any one topic and a last `**` any number."""
    if pattern[-1:] == ["**"]:
        pattern = pattern[:-1]
        topics = topics[: len(pattern)]
    return len(topics) == len(pattern) and all(want in ("*", have) for want, have in zip(pattern, topics, strict=True))
