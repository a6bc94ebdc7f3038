"""What each tab of a contract's page shows."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from flask import request

from lumen_api.backend import Backend
from lumen_api.explorer import charts
from lumen_api.http.errors import NotFoundError, explained
from lumen_api.http.parameters import Call, Paging, Parameters
from lumen_api.http.replies import Row, plain
from lumen_api.queries import calls, interfaces, stats, storage, tables
from lumen_api.reader import Reader
from lumen_etl.chain.positions import LAST_POSITION, format_id
from lumen_etl.chain.ranges import Span
from lumen_etl.contracts.diff import signature
from lumen_etl.contracts.spec import Type
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.schema.tables import EVENTS

M = TypeVar("M", bound=Parameters)

_ROWS = 25
_CHART_SEGMENTS = 12  # About a week, for a contract that is always busy.
_TEXT_TYPES = {"String", "Symbol", "Bytes", "BytesN", "Address", "MuxedAddress"}
# The longest history, in ledgers, that each resolution is drawn for. The chart is of the newest part.
_RESOLUTIONS = {"ledger": charts.MAX_BARS, "1m": 1_400, "1h": 80_000, "1d": 1_800_000}


def paging(model: type[M], *kept: str) -> M:
    given = {name: request.args[name] for name in ("after", *kept) if request.args.get(name)}
    return model.model_validate({"limit": _ROWS, **given})


def tokens_in(backend: Backend, rows: Iterable[Row]) -> dict[str, Row]:
    named = {row.get(column) for row in rows for column in ("contract_id", "sell_token", "buy_token")}
    return backend.db.read(storage.tokens, {contract for contract in named if contract})


def _activity(reader: Reader, contract: str) -> charts.Chart | None:
    newest = list(islice(reader.pager.spans_with_rows(EVENTS.name, contract, ALL_LEDGERS), _CHART_SEGMENTS + 1))
    if not (shown := newest[:_CHART_SEGMENTS]):
        return None
    span = Span(shown[-1].first, shown[0].last)
    resolution = next((name for name, longest in _RESOLUTIONS.items() if span.size <= longest), "1w")
    unit = {"bucket" if resolution == "ledger" else "resolution": resolution}
    listing = stats.stats(reader, contract, stats.StatsFilters.model_validate(unit | {"from_ledger": span.first}))
    # Counting that stopped short of the contract's start has only part of its oldest bucket.
    return charts.activity(
        listing.rows[:-1] if listing.extra["has_more"] or newest != shown else listing.rows, resolution
    )


def _events(backend: Backend, contract: str) -> Row:
    newest = backend.db.read(Reader.list_coverage, "events", None).ledgers
    filters = paging(Paging, "event_name")
    filters.to_ledger = newest and newest.last  # The live list takes over from there.
    listing = backend.db.read(tables.rows, "events", contract, filters)
    chart = None if filters.after else backend.db.read(_activity, contract)
    live_after = format_id(newest.last, LAST_POSITION) if newest and listing.rows and not filters.after else None
    return {"listing": listing, "rows": plain(listing.rows), "chart": chart, "live_after": live_after}


def _transfers(backend: Backend, contract: str) -> Row:
    return {"listing": backend.db.read(tables.rows, "transfers", contract, paging(Paging))}


def _swaps(backend: Backend, contract: str) -> Row:
    listing = backend.db.read(tables.rows, "swaps", contract, filters := paging(Paging))
    recent = backend.db.read(tables.rows, "swaps", contract, filters.model_copy(update={"limit": 200})).rows
    known = tokens_in(backend, recent)
    return {"listing": listing, "chart": charts.prices(recent, known), "tokens": known}


def _state(backend: Backend, contract: str) -> Row:
    found: Row = {"state": None, "data": None}
    with suppress(NotFoundError):
        listing = backend.db.read(
            storage.state, contract, paging(storage.StateFilters, "ledger").model_copy(update={"limit": 1})
        )
        found["state"] = plain(listing.rows[0]) | listing.extra
    with suppress(NotFoundError):
        keys = paging(storage.ValuePaging, "ledger")
        keys.sort = None if keys.ledger or keys.after else "ledger"
        listing = backend.db.read(storage.data, contract, keys)
        found |= {"data": plain(listing.rows), "listing": listing}
    return found


def _interface(backend: Backend, contract: str) -> Row:
    interface = interfaces.described(backend, contract).interface
    groups: dict[str, Any] = {
        "Functions": interface.functions,
        "Events": interface.events,
        "Types": interface.definitions,
    }
    return {
        "history": interfaces.history(backend, contract, interfaces.HistoryPaging(limit=20)).rows,
        "groups": {title: [(signature(entry), entry.doc) for entry in entries] for title, entries in groups.items()},
    }


def _call(backend: Backend, contract: str) -> Row:
    interface = interfaces.callable_interface(backend, contract).interface
    functions = [function for function in interface.functions if not function.name.startswith("__")]
    function = interface.function(request.values.get("function", "")) or next(iter(functions), None)
    found: Row = {"functions": functions, "function": function}
    if request.method == "POST" and function:
        args = [_typed(field.type, request.form.get(f"arg{index}", "")) for index, field in enumerate(function.inputs)]
        body = Call(function=function.name, args=args, source_account=request.form.get("source", "").strip() or None)
        try:
            run = calls.simulate if request.form.get("mode") == "simulate" else calls.call
            found["outcome"] = plain(run(backend, contract, body))
            found["tokens"] = tokens_in(backend, found["outcome"].get("events", ()))
        except Exception as error:
            found["failure"] = explained(error)
    return found


def _typed(declared: Type, text: str) -> Any:
    """Text is taken as it is where the type is text, and as JSON elsewhere if it can be."""
    if declared.kind == "Option":
        return _typed(declared.parts[0], text) if text.strip() else None
    if declared.kind not in _TEXT_TYPES:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text if declared.kind == "String" else text.strip()


TABS: dict[str, Callable[[Backend, str], Row]] = {
    "events": _events,
    "transfers": _transfers,
    "swaps": _swaps,
    "state": _state,
    "interface": _interface,
    "call": _call,
}
