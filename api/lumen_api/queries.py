"""The reads behind the routes, each giving rows in the API's shape."""

import json
from contextlib import suppress
from typing import Any

import msgspec
from psycopg.errors import UndefinedTable

from lumen_api.parameters import EventFilters, TransactionFilters, TransferFilters, format_cursor
from lumen_etl.positions import format_id, parse_id
from lumen_etl.store import chain, locators
from lumen_etl.store.coverage import ALL_LEDGERS
from lumen_etl.store.database import Connection
from lumen_etl.store.paging import Selection, read_page

Row = dict[str, Any]

_EVENT_COLUMNS = """contract_id, ledger_closed_at, tx_hash, event_type, topics, value, decoded_topics, decoded_value,
                    event_name, in_successful_call, created_at"""
_TRANSFER_FIELDS = ("contract_id", "ledger_closed_at", "kind", "from_addr", "to_addr", "amount", "to_muxed_id", "asset")
_TRANSFER_COLUMNS = ", ".join(_TRANSFER_FIELDS).replace("amount", "amount::text") + ", tx_hash"
_CONTRACT_FIELDS = ("contract_id", "event_count", "first_seen_ledger", "last_seen_ledger")


def _event(row: tuple[Any, ...]) -> Row:
    ledger, position, contract, closed_at, tx_hash, kind, topics, value, topics_json, value_json, name, ok, stored = row
    event_id = format_id(ledger, position)
    return {
        "event_id": event_id,
        "contract_id": contract,
        "ledger": ledger,
        "ledger_closed_at": closed_at,
        "tx_hash": tx_hash.hex(),
        "event_type": kind,
        "topics": topics,
        "value": value,
        "decoded_topics": msgspec.Raw(topics_json),
        "decoded_value": msgspec.Raw(value_json),
        "event_name": name,
        "enriched": None,
        "in_successful_call": ok,
        "paging_token": event_id,
        "created_at": stored,
    }


def contract_events(
    connection: Connection, segment_ledgers: int, contract: str, filters: EventFilters
) -> tuple[list[Row], str | None]:
    selection = Selection("events", contract)
    selection.narrow(filters.from_ledger, filters.to_ledger)
    if filters.since:
        selection.narrow(chain.first_closed_since(connection, filters.since) or ALL_LEDGERS.last + 1, None)
    if filters.until:
        selection.narrow(None, chain.last_closed_until(connection, filters.until) or 0)
    topics = [filters.topic0, filters.topic1, filters.topic2, filters.topic3]
    # Stored text never holds a NUL, and `param` looks in `enriched`, which is null for every event.
    if filters.param is not None or any("\0" in (text or "") for text in (filters.event_name, *topics)):
        return [], None
    if filters.event_name is not None:
        key = locators.topic_key(contract, 0, _json(filters.event_name))
        selection.require("event_name = %s", filters.event_name, term=[key])
    for index, text in enumerate(topics):
        if text is not None:
            _require_topic(selection, contract, index, text)
    if filters.successful_only:
        selection.require("in_successful_call")
    page = read_page(
        connection,
        segment_ledgers,
        selection,
        _EVENT_COLUMNS,
        limit=filters.limit,
        offset=filters.offset,
        before=filters.after,
    )
    return [_event(row) for row in page.rows], format_cursor(page.resume_at)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _require_topic(selection: Selection, contract: str, index: int, text: str) -> None:
    """The topic is that text, or what the text means as JSON."""
    meanings: list[Any] = [text]
    with suppress(msgspec.MsgspecError, RecursionError):
        meaning = msgspec.json.decode(text)
        if "\\u0000" not in _json(meaning).replace("\\\\", ""):
            meanings.append(meaning)
    spellings = [_json(meaning) for meaning in meanings]
    equal = f"decoded_topics::jsonb -> {index} = any(%s::jsonb[])"
    if any(isinstance(meaning, list | dict | float) for meaning in meanings):
        selection.require(equal, spellings)  # These have many spellings, so cannot be located by one.
    else:
        # Looking for the text first spares most rows a parse.
        found = " or ".join(["strpos(decoded_topics, %s) > 0"] * len(spellings))
        keys = [locators.topic_key(contract, index, spelling) for spelling in spellings]
        selection.require(f"case when {found} then {equal} end", *spellings, spellings, term=keys)


def event(connection: Connection, event_id: str) -> Row | None:
    query = f"select ledger, position, {_EVENT_COLUMNS} from lumen_rows.events where ledger = %s and position = %s"
    place = parse_id(event_id)
    with suppress(UndefinedTable):  # Nothing has been indexed yet.
        if place and (row := connection.execute(query, place, binary=True).fetchone()):
            return _event(row)
    return None


def transaction_events(
    connection: Connection, segment_ledgers: int, tx_hash: bytes, filters: TransactionFilters
) -> list[Row]:
    """In chain order, and one more than the limit if there are more."""
    query = f"""select ledger, position, {_EVENT_COLUMNS} from lumen_rows.events
                where ledger = any(%s::int4[]) and tx_hash = %s order by ledger, position limit %s"""
    for ledgers in locators.locate(connection, [[locators.transaction_key(tx_hash)]], ALL_LEDGERS, segment_ledgers):
        if rows := connection.execute(query, [ledgers, tx_hash, filters.limit + 1], binary=True).fetchall():
            return [row for row in map(_event, rows) if row["in_successful_call"] or not filters.successful_only]
    return []


def transfers(
    connection: Connection, segment_ledgers: int, contract: str | None, filters: TransferFilters, *, paged: bool
) -> tuple[list[Row], str | None]:
    selection = Selection("transfers", contract)
    for column, address in (("from_addr", filters.from_addr), ("to_addr", filters.to_addr)):
        if address is not None:
            if "\0" in address:
                return [], None
            selection.require(
                f"{column} = %s", address, term=[locators.column_key("transfers", column, address, contract)]
            )
    page = read_page(
        connection,
        segment_ledgers,
        selection,
        _TRANSFER_COLUMNS,
        limit=filters.limit,
        offset=filters.offset,
        before=filters.after,
        may_stop_early=paged,
    )
    rows = [
        {
            "event_id": format_id(ledger, position),
            "ledger": ledger,
            "tx_hash": tx_hash.hex(),
            **dict(zip(_TRANSFER_FIELDS, own, strict=True)),
        }
        for ledger, position, *own, tx_hash in page.rows
    ]
    return rows, format_cursor(page.resume_at)


def contracts(connection: Connection, limit: int | None, after: str | None) -> list[Row]:
    """Busiest first."""
    rows = connection.execute(
        f"""select {", ".join(_CONTRACT_FIELDS)} from lumen.contracts
            where %(after)s::text is null or (-event_count, contract_id) >
                  (select -event_count, contract_id from lumen.contracts where contract_id = %(after)s)
            order by event_count desc, contract_id limit %(limit)s""",
        {"after": after, "limit": limit},
    )
    return [dict(zip(_CONTRACT_FIELDS, row, strict=True)) for row in rows]
