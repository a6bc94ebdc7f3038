"""Reads events and the list of contracts that emit them.

An event is *enriched* with its name and named parameters, taken from the interface (the spec) that its contract had at
the time. That is computed on each read and never stored. A *locator* is an index from a transaction, topic or address
to the ledgers that have it.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import takewhile
from typing import Any

import msgspec

from lumen_api.filters import Filter, json_values
from lumen_api.filters.clauses import addresses_in
from lumen_api.http.errors import BadRequestError, NotFoundError, NotIndexedError
from lumen_api.http.parameters import ContractPaging, TransactionFilters, checked_tx_hash
from lumen_api.http.replies import Listing, Row
from lumen_api.reader import Reader
from lumen_etl.chain.addresses import is_contract
from lumen_etl.chain.positions import format_id, parse_id
from lumen_etl.chain.ranges import Span
from lumen_etl.contracts.enrichment import DecodedEvent, Enriched, asset_template, enrich, enrich_asset_event, places_of
from lumen_etl.contracts.spec import Interface
from lumen_etl.contracts.timeline import executables_at, is_wasm
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.locators import locator_index
from lumen_etl.store.read.fetching import fetch_whole
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.schema.tables import EVENTS
from lumen_etl.xdr import tags

COLUMNS = """contract_id, topics, value, decoded_topics, decoded_value, event_type, ledger_closed_at,
             encode(tx_hash, 'hex'), event_name, in_successful_call, created_at"""
# A cursor says which order it continues. A bare id continues the list by count, unless `sort` says otherwise.
_CONTRACT_CURSOR = re.compile(r"(?:(?P<by_id>id):|(?P<count>[0-9]{1,18}):)?(?P<contract>\w*)")
_CONTRACT_FIELDS = ("contract_id", "event_count", "first_seen_ledger", "last_seen_ledger")
_LONGEST_ASSET_EVENT = 128  # A longer name and asset are not a real asset's, and would swell the template cache.
_decode = msgspec.json.Decoder().decode


class EventRow(msgspec.Struct, gc=False):
    """An event as the API sends it. It is a struct because building a dict takes three times as long."""

    event_id: str
    contract_id: str
    ledger: int
    ledger_closed_at: datetime
    tx_hash: str
    event_type: str
    topics: list[bytes]
    value: bytes
    decoded_topics: msgspec.Raw
    decoded_value: msgspec.Raw
    event_name: str | None
    enriched: Enriched | msgspec.Raw | None
    in_successful_call: bool | None
    paging_token: str
    created_at: datetime

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def serialize(reader: Reader, found: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Turns rows of (ledger, position, *COLUMNS) into enriched `EventRow`s."""
    if not found:
        return []
    # Working by column keeps the loops out of Python.
    ledgers, positions, contracts, topics, values, *rest = zip(*found, strict=True)
    topics_json, values_json, kinds, closed_at, hashes, names, successes, stored_at = rest
    ids, enriched = list(map(format_id, ledgers, positions)), _enrich_rows(reader, found)
    origin = ids, contracts, ledgers, closed_at, hashes
    content = kinds, topics, values, map(msgspec.Raw, topics_json), map(msgspec.Raw, values_json), names
    rows = list(map(EventRow, *origin, *content, enriched, successes, ids, stored_at))
    not_enriched = enriched.count(None)
    reader.count_enriched(len(rows) - not_enriched, not_enriched)
    return rows


def _enrich_rows(reader: Reader, found: Sequence[tuple[Any, ...]]) -> list[Enriched | msgspec.Raw | None]:
    """Returns the `enriched` field for each row of (ledger, position, *COLUMNS), or None where there is none."""
    if (network := reader.database.network) is None:
        return [None] * len(found)
    results: list[Enriched | msgspec.Raw | None] = []
    passphrase, may_be_behind = network.passphrase, True
    for ledger, position, contract, topics, value, topics_json, value_json, kind, _, _, name, _, _ in found:
        if kind != "contract":
            results.append(None)
            continue
        # Byte 3 of a value's XDR is its type. An asset's event has the asset as a string in its last topic.
        asset = topics[-1] if name and topics[-1][3] == tags.STRING else b""
        enriched = None
        if (asset or name == "fee") and len(asset) + len(name) <= _LONGEST_ASSET_EVENT:
            # Assets' events are the commonest, so their JSON is filled into a cached template without being parsed.
            fill = asset_template(passphrase, contract, name, len(topics), asset, value[3])
            if fill and (filled := fill(topics_json, value_json)):
                results.append(msgspec.Raw(filled))
                continue
            event = DecodedEvent.of(_decode(topics_json), _decode(value_json), topics, value)
            enriched = enrich_asset_event(network, contract, event)
        if enriched is None:
            executables = executables_at(reader.timeline(contract), ledger, position)
            if not executables and may_be_behind:  # The row may be newer than the cached timeline.
                may_be_behind = False
                executables = executables_at(reader.timeline(contract), ledger, position) if reader.refresh() else []
            if interfaces := executables and _interfaces(reader, executables):
                event = DecodedEvent.of(_decode(topics_json), _decode(value_json), topics, value)
                enriched = next(filter(None, (enrich(interface, event) for interface in interfaces)), None)
        results.append(enriched)
    return results


def _interfaces(reader: Reader, executables: list[str]) -> list[Interface]:
    """Returns the executables' interfaces, stopping at the first that is unknown, since it could be the event's."""
    specs = (reader.spec(executable) if is_wasm(executable) else None for executable in executables)
    return [spec.interface for spec in takewhile(bool, specs) if spec and spec.interface]


def filter_by_params(reader: Reader, selection: Selection, row_filter: Filter) -> None:
    """Makes a selection of COLUMNS keep only the events that match the filter's `param` clauses."""
    tests = [clause.test for clause in row_filter.clauses if "enriched" in clause.columns]
    selection.row_filter = lambda found: [
        row
        for row, enriched in zip(found, _enrich_rows(reader, found), strict=True)
        if all(test({"enriched": enriched}) for test in tests)
    ]
    if selection.contract and all(not wanted.keys() <= {"event", "params"} for wanted in row_filter.params[0]):
        searches = (_searches_for(reader, selection.contract, wanted) for wanted in row_filter.params[0])
        selection.require_any([terms for alternatives in searches for terms in alternatives])


def _searches_for(reader: Reader, contract: str, wanted: dict[str, Any]) -> list[list[locator_index.Term]]:
    """Returns alternative locator searches that together find every event of the contract that can match `wanted`.

    The contract's interfaces say which events have the parameter and in which topic. That narrows the search, because
    the same address is often common in other events.
    """
    name, value = max(wanted.items(), key=lambda item: len(addresses_in(item[1])))
    specs = (reader.spec(period.executable) for period in reader.timeline(contract))
    searches: list[list[locator_index.Term]] = []
    for first, topic in places_of({spec.interface for spec in specs if spec and spec.interface}, name):
        others = locator_index.OTHER_ADDRESSES
        place = min(topic, others) if topic is not None and isinstance(value, str) else others
        texts = [(place, address) for address in addresses_in(value)]
        texts += [(0, json_values.as_text(first))] if first else []
        searches.append([[locator_index.topic_key(contract, *text)] for text in texts])
    return searches


def event(reader: Reader, event_id: str) -> Any:
    """Returns the event with this id, or raises `NotFoundError`, or `NotIndexedError` if `--table` left it out."""
    query = f"select ledger, position, {COLUMNS} from lumen_rows.events where ledger = %s and position = %s"
    place = parse_id(event_id) if EVENTS.name in reader.tables() else None
    if not place or not (found := reader.connection.execute(query, place, binary=True).fetchall()):
        if place and (reader.status(EVENTS).known_to_database - reader.status(EVENTS).known).span_of(place[0]):
            raise NotIndexedError(f"the events of ledger {place[0]} are not indexed, since --table chose other tables")
        raise NotFoundError("no such event")
    return serialize(reader, found)[0]


def transaction_events(reader: Reader, tx_hash: str, filters: TransactionFilters) -> Listing:
    """Returns the matching events of one transaction, in chain order."""
    checked_tx_hash(tx_hash)
    row_filter = Filter(EVENTS, filters.column_filters, other_names=type(filters).model_fields)
    query = f"""select ledger, position, {COLUMNS} from lumen_rows.events
                where ledger = any(%s::int4[]) and tx_hash = %s order by ledger, position limit %s"""
    wanted, size, span = bytes.fromhex(tx_hash), reader.database.segment_ledgers, ALL_LEDGERS
    rows, count = [], None if row_filter.clauses else filters.limit + 1
    for _, ledgers in locator_index.locate(
        reader.connection, [[locator_index.transaction_key(wanted)]], ALL_LEDGERS, size
    ):
        if found := reader.connection.execute(query, [ledgers, wanted, count], binary=True).fetchall():
            rows = list(filter(row_filter.matches, serialize(reader, found)))
            span = Span(found[0][0], found[0][0])
            break
    shown = rows[: filters.limit]
    body = {"tx_hash": wanted.hex(), "count": len(shown), "data": shown, "has_more": len(rows) > len(shown)}
    return Listing(shown, None, reader.list_coverage(EVENTS.name, None, span, bounded_below=span != ALL_LEDGERS), body)


def contracts(reader: Reader, paging: ContractPaging | None) -> Listing:
    """Returns a page of the contracts that have events, or all of them, busiest first, if `paging` is None.

    Pages are ordered by id unless the caller asks otherwise, because counts change between pages.
    """
    limit, cursor = (paging.limit, paging.after or "") if paging else (None, "")
    if not (match := _CONTRACT_CURSOR.fullmatch(cursor)) or (cursor and not is_contract(match["contract"])):
        raise BadRequestError("after: not a cursor; pass the next_cursor of the page before")
    by_id = bool(paging and paging.sort == "contract_id")
    if cursor and paging and "sort" not in paging.model_fields_set:
        by_id = bool(match["by_id"])
    order, place = "contract_id", "%(contract)s"
    if not by_id:
        count = "coalesce(%(count)s::int8, (select event_count from lumen.contracts where contract_id = %(contract)s))"
        order, place = f"-event_count, {order}", f"-{count}, {place}"
    coverage = reader.list_coverage(EVENTS.name, None)
    found = fetch_whole(
        reader.connection,
        f"""select {", ".join(_CONTRACT_FIELDS)} from lumen.contracts
            where {f"({order}) > ({place})" if cursor else "true"} order by {order} limit %(limit)s""",
        match.groupdict() | {"limit": limit and limit + 1},
    )
    rows = [dict(zip(_CONTRACT_FIELDS, row, strict=True)) for row in found]
    if not limit or len(rows) <= limit:
        return Listing(rows, None, coverage)
    return Listing(rows[:limit], f"{'id' if by_id else rows[-2]['event_count']}:{rows[-2]['contract_id']}", coverage)


def contract_totals(reader: Reader, contract: str) -> Row | None:
    """Returns a contract's event count and its first and last ledger, or None if it has no events."""
    query = f"select {', '.join(_CONTRACT_FIELDS)} from lumen.contracts where contract_id = %s"
    row = reader.connection.execute(query, [contract]).fetchone()
    return dict(zip(_CONTRACT_FIELDS, row, strict=True)) if row else None
