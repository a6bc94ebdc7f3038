"""Events, with what their contract's interface at the time says of them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from typing import Any

import msgspec

from lumen_api.errors import BadRequestError, NotFoundError
from lumen_api.parameters import ContractPaging, EventFilters, TransactionFilters
from lumen_api.queries import tables
from lumen_api.reader import Reader
from lumen_api.replies import Listing, Row
from lumen_etl.addresses import ANY_ADDRESS, is_contract
from lumen_etl.contracts.enrichment import Emitted, Enriched, asset_template, enrich, enrich_asset_event, places_of
from lumen_etl.contracts.spec import Interface
from lumen_etl.contracts.timeline import executables_at, is_wasm
from lumen_etl.positions import format_id, parse_id
from lumen_etl.ranges import Span
from lumen_etl.store import locators
from lumen_etl.store.coverage import ALL_LEDGERS
from lumen_etl.store.paging import Selection, is_storable
from lumen_etl.store.tables import EVENTS
from lumen_etl.xdr import tags

COLUMNS = """contract_id, topics, value, decoded_topics, decoded_value, event_type, ledger_closed_at,
             encode(tx_hash, 'hex'), event_name, in_successful_call, created_at"""
_CONTRACT_FIELDS = ("contract_id", "event_count", "first_seen_ledger", "last_seen_ledger")
_MAX_PARAM_ADDRESSES = 4
_decode = msgspec.json.Decoder().decode


class EventRow(msgspec.Struct, gc=False):
    """A struct, because a page of these is the commonest request, and a dict takes three times as long."""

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


def spelled(reader: Reader, found: Sequence[tuple[Any, ...]]) -> list[Any]:
    """From the ledger, the position and COLUMNS."""
    rows, enriched, raw = [], _enriched(reader, found), msgspec.Raw
    for row, described in zip(found, enriched, strict=True):
        ledger, position, contract, topics, value, topics_json, value_json, kind, closed_at, tx, name, ok, stored = row
        own = format_id(ledger, position)
        rows.append(
            EventRow(
                own,
                contract,
                ledger,
                closed_at,
                tx,
                kind,
                topics,
                value,
                raw(topics_json),
                raw(value_json),
                name,
                described,
                ok,
                own,
                stored,
            )
        )
    bare = enriched.count(None)
    reader.memory.count_enriched(len(rows) - bare, bare)
    return rows


def _enriched(reader: Reader, found: Sequence[tuple[Any, ...]]) -> list[Enriched | msgspec.Raw | None]:
    if (network := reader.database.network) is None:
        return [None] * len(found)
    results: list[Enriched | msgspec.Raw | None] = []
    passphrase, may_be_behind = network.passphrase, True
    for ledger, position, contract, topics, value, topics_json, value_json, kind, _, _, name, _, _ in found:
        if kind != "contract":
            results.append(None)
            continue
        asset = topics[-1] if name and topics[-1][3] == tags.STRING else b""
        enriched = None
        if asset or name == "fee":
            template = asset_template(passphrase, contract, name, len(topics), asset, value[3])
            if template and len(texts := topics_json[1:-1].split(",")) == len(topics):
                texts.append(value_json)
                results.append(msgspec.Raw(template[0] % template[1](texts)))
                continue
            event = Emitted.of(_decode(topics_json), _decode(value_json), topics, value)
            enriched = enrich_asset_event(network, contract, event)
        if enriched is None:
            executables = executables_at(reader.timeline(contract), ledger, position)
            if not executables and may_be_behind:  # The row may be newer than what is remembered.
                may_be_behind = False
                executables = executables_at(reader.timeline(contract), ledger, position) if reader.catch_up() else []
            if interfaces := executables and _interfaces(reader, executables):
                event = Emitted.of(_decode(topics_json), _decode(value_json), topics, value)
                enriched = next(filter(None, (enrich(interface, event) for interface in interfaces)), None)
        results.append(enriched)
    return results


def _interfaces(reader: Reader, executables: list[str]) -> list[Interface]:
    """Up to the first that is not known, since an event could be that one's."""
    specs = (reader.spec(executable) if is_wasm(executable) else None for executable in executables)
    return [spec.interface for spec in takewhile(bool, specs) if spec and spec.interface]


def contract_events(reader: Reader, contract: str, filters: EventFilters) -> Listing:
    if EVENTS.name not in reader.tables:
        return tables.NOTHING
    selection = tables.select(reader, EVENTS, contract, filters)
    topics = [filters.topic0, filters.topic1, filters.topic2, filters.topic3]
    if not all(is_storable(text) for text in (filters.event_name, *topics) if text):
        selection.match_nothing()
    else:
        if filters.event_name is not None:
            key = locators.topic_key(contract, 0, _json(filters.event_name))
            selection.require("event_name = %s", filters.event_name, term=[key])
        for index, text in enumerate(topics):
            if text is not None:
                _require_topic(selection, index, text)
    if filters.successful_only:
        selection.require("in_successful_call")
    if filters.param is not None:
        _require_param(reader, selection, contract, filters.param)
    return tables.listed(reader, selection, filters, COLUMNS, lambda found: spelled(reader, found))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def topic_meanings(text: str) -> list[Any]:
    """A topic filter matches that text, and what the text means as JSON."""
    meanings: list[Any] = [text]
    with suppress(msgspec.MsgspecError, RecursionError, ValueError):
        meaning = _decode(text)
        if "\\u0000" not in _json(meaning).replace("\\\\", ""):
            meanings.append(meaning)
    return meanings


def only_spellings(meanings: list[Any]) -> list[str] | None:
    """How stored JSON spells them, unless one has many spellings."""
    return None if any(isinstance(meaning, list | dict | float) for meaning in meanings) else list(map(_json, meanings))


def _require_topic(selection: Selection, index: int, text: str) -> None:
    meanings = topic_meanings(text)
    equal = f"decoded_topics::jsonb -> {index} = any(%s::jsonb[])"
    if (spellings := only_spellings(meanings)) is None:
        selection.require(equal, list(map(_json, meanings)))
    else:
        # Looking for the text first spares most rows a parse.
        found = " or ".join(["strpos(decoded_topics, %s) > 0"] * len(spellings))
        keys = [locators.topic_key(selection.contract, index, s) for s in spellings] if selection.contract else []
        selection.require(f"case when {found} then {equal} end", *spellings, spellings, term=keys)


def _require_param(reader: Reader, selection: Selection, contract: str, wanted: dict[str, Any]) -> None:
    def key(place: int, text: str) -> list[locators.Key]:
        return [locators.topic_key(contract, place, text)]

    def addresses_in(value: Any) -> list[str]:
        return list(dict.fromkeys(re.findall(f'"{ANY_ADDRESS}"', json.dumps(value))))[:_MAX_PARAM_ADDRESSES]

    for address in addresses_in(list(wanted.values())):
        anywhere = [one for place in range(locators.OTHER_ADDRESSES + 1) for one in key(place, address)]
        selection.require("strpos(decoded_topics || decoded_value, %s) > 0", address, term=anywhere)
    if not wanted.keys() <= {"event", "params"}:
        # The specs say which events have the parameter, and where. An address is often common elsewhere.
        name, value = max(wanted.items(), key=lambda item: len(addresses_in(item[1])))
        specs = (reader.spec(stretch.executable) for stretch in reader.timeline(contract))
        places = places_of({spec.interface for spec in specs if spec and spec.interface}, name)
        alternatives = []
        for first, topic in places:
            others = locators.OTHER_ADDRESSES
            place = min(topic, others) if topic is not None and isinstance(value, str) else others
            alternatives.append(
                [*(key(place, a) for a in addresses_in(value)), *([key(0, _json(first))] if first else [])]
            )
        selection.require_any(alternatives)
    selection.sift = lambda found: [
        row for row, enriched in zip(found, _enriched(reader, found), strict=True) if has_param(enriched, wanted)
    ]


def has_param(found: Enriched | msgspec.Raw | None, wanted: dict[str, Any]) -> bool:
    if found is None:
        return False
    enriched = _decode(found) if isinstance(found, msgspec.Raw) else found
    return _contains({name: p["value"] for name, p in enriched["params"].items()}, wanted) or _contains(
        enriched, wanted
    )


def _contains(whole: Any, part: Any) -> bool:
    """As PostgreSQL's `@>`."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and _contains(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return isinstance(whole, list) and all(any(_contains(item, wanted) for item in whole) for wanted in part)
    return is_same(whole, part)


def is_same(one: Any, other: Any) -> bool:
    """As PostgreSQL's `=` on JSON, where true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def event(reader: Reader, event_id: str) -> Any:
    query = f"select ledger, position, {COLUMNS} from lumen_rows.events where ledger = %s and position = %s"
    place = parse_id(event_id) if EVENTS.name in reader.tables else None
    if not place or not (found := reader.connection.execute(query, place, binary=True).fetchall()):
        raise NotFoundError("no such event")
    return spelled(reader, found)[0]


def transaction_events(reader: Reader, tx_hash: str, filters: TransactionFilters) -> Listing:
    """In chain order."""
    if not re.fullmatch("[0-9a-fA-F]{64}", tx_hash):
        raise BadRequestError("invalid transaction hash: expected 64 hex digits")
    query = f"""select ledger, position, {COLUMNS} from lumen_rows.events
                where ledger = any(%s::int4[]) and tx_hash = %s order by ledger, position limit %s"""
    wanted, size, span = bytes.fromhex(tx_hash), reader.database.segment_ledgers, ALL_LEDGERS
    rows = []
    for _, ledgers in locators.locate(reader.connection, [[locators.transaction_key(wanted)]], ALL_LEDGERS, size):
        if found := reader.connection.execute(query, [ledgers, wanted, filters.limit + 1], binary=True).fetchall():
            rows = [row for row in spelled(reader, found) if row["in_successful_call"] or not filters.successful_only]
            span = Span(found[0][0], found[0][0])
            break
    shown = rows[: filters.limit]
    body = {"tx_hash": wanted.hex(), "count": len(shown), "data": shown, "has_more": len(rows) > len(shown)}
    return Listing(shown, None, reader.extent(EVENTS.name, None, span, bounded_below=bool(rows)), body)


def contracts(reader: Reader, paging: ContractPaging | None) -> Listing:
    """Busiest first."""
    limit, after = (paging.limit, paging.after or None) if paging else (None, None)
    if after and not is_contract(after):
        raise BadRequestError("after: not a cursor; pass the next_cursor of the page before")
    extent = reader.extent(EVENTS.name, None)
    found = reader.connection.execute(
        f"""select {", ".join(_CONTRACT_FIELDS)} from lumen.contracts
            where %(after)s::text is null or (-event_count, contract_id) >
                  (select -event_count, contract_id from lumen.contracts where contract_id = %(after)s)
            order by event_count desc, contract_id limit %(limit)s""",
        {"after": after, "limit": limit and limit + 1},
    )
    rows = [dict(zip(_CONTRACT_FIELDS, row, strict=True)) for row in found]
    return Listing(rows[:limit], rows[-2]["contract_id"] if limit and len(rows) > limit else None, extent)


def contract_totals(reader: Reader, contract: str) -> Row | None:
    query = f"select {', '.join(_CONTRACT_FIELDS)} from lumen.contracts where contract_id = %s"
    row = reader.connection.execute(query, [contract]).fetchone()
    return dict(zip(_CONTRACT_FIELDS, row, strict=True)) if row else None
