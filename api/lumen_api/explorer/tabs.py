"""Loads the template variables of the tabs that every contract's page has: events, interface and call."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from flask import request

from lumen_api.backend import Backend
from lumen_api.explorer import charts
from lumen_api.http.errors import to_api_error
from lumen_api.http.parameters import Call, Paging
from lumen_api.http.replies import Row, plain
from lumen_api.queries import calls, interfaces, stats, tables
from lumen_api.queries.lookups import describe_tokens
from lumen_api.reader import Reader
from lumen_etl.chain.positions import LAST_POSITION, format_id
from lumen_etl.chain.ranges import Span
from lumen_etl.contracts.diff import signature
from lumen_etl.contracts.spec import Type
from lumen_etl.plugin.api import Chart, PanelRequest
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.schema.tables import EVENTS

_CHART_SEGMENTS = 12  # About a week, for a contract that is always busy.
_TEXT_TYPES = {"String", "Symbol", "Bytes", "BytesN", "Address", "MuxedAddress"}
# The longest history, in ledgers, that each resolution is drawn for. The chart is of the newest part.
_RESOLUTIONS = {"ledger": charts.MAX_BARS, "1m": 1_400, "1h": 80_000, "1d": 1_800_000}


def tokens_in(backend: Backend, events: Iterable[Row]) -> dict[str, Row]:
    """Returns the description of each token among the contracts that emitted these events."""
    return backend.db.read(describe_tokens, [event["contract_id"] for event in events])


def _activity_chart(reader: Reader, contract: str) -> Chart | None:
    """Returns a chart of the contract's events in its newest segments, or None if it has no events."""
    newest = list(islice(reader.pager.spans_with_rows(EVENTS.name, contract, ALL_LEDGERS), _CHART_SEGMENTS + 1))
    if not (shown := newest[:_CHART_SEGMENTS]):
        return None
    span = Span(shown[-1].first, shown[0].last)
    resolution = next((name for name, longest in _RESOLUTIONS.items() if span.size <= longest), "1w")
    unit = {"bucket" if resolution == "ledger" else "resolution": resolution}
    listing = stats.stats(reader, contract, stats.StatsFilters.model_validate(unit | {"from_ledger": span.first}))
    # Counting that stopped short of the contract's start has only part of its oldest bucket.
    return charts.activity_chart(
        listing.rows[:-1] if listing.extra["has_more"] or newest != shown else listing.rows, resolution
    )


def _load_events(backend: Backend, contract: str) -> Row:
    """Returns a page of a contract's events, its chart, and the id after which the browser streams new events."""
    indexed = backend.db.read(Reader.list_coverage, "events", None).ledgers
    filters = PanelRequest(contract, request.args).parameters(Paging, "event_name")
    filters.to_ledger = indexed and indexed.last  # Later events reach the browser through its stream.
    listing = backend.db.read(tables.rows, "events", contract, filters)
    chart = None if filters.after else backend.db.read(_activity_chart, contract)
    live_after = format_id(indexed.last, LAST_POSITION) if indexed and listing.rows and not filters.after else None
    return {"listing": listing, "rows": plain(listing.rows), "chart": chart, "live_after": live_after}


def _load_interface(backend: Backend, contract: str) -> Row:
    """Returns a contract's versions, and its functions, events and types as signatures with their docs."""
    interface = interfaces.interface_of(backend, contract).interface
    groups: dict[str, Any] = {
        "Functions": interface.functions,
        "Events": interface.events,
        "Types": interface.definitions,
    }
    return {
        "history": interfaces.history(backend, contract, interfaces.HistoryPaging(limit=20)).rows,
        "groups": {title: [(signature(entry), entry.doc) for entry in entries] for title, entries in groups.items()},
    }


def _load_call(backend: Backend, contract: str) -> Row:
    """Returns the form's functions. For a POST it also makes the call, and adds its `outcome` or `failure`."""
    interface = interfaces.callable_interface(backend, contract).interface
    functions = [function for function in interface.functions if not function.name.startswith("__")]
    function = interface.function(request.values.get("function", "")) or next(iter(functions), None)
    variables: Row = {"functions": functions, "function": function}
    if request.method == "POST" and function:
        args = [
            _parse_argument(field.type, request.form.get(f"arg{index}", ""))
            for index, field in enumerate(function.inputs)
        ]
        body = Call(function=function.name, args=args, source_account=request.form.get("source", "").strip() or None)
        try:
            run = calls.simulate if request.form.get("mode") == "simulate" else calls.call
            variables["outcome"] = plain(run(backend, contract, body))
            variables["tokens"] = tokens_in(backend, variables["outcome"].get("events", ()))
        except Exception as error:
            variables["failure"] = to_api_error(error)
    return variables


def _parse_argument(declared: Type, text: str) -> Any:
    """Returns a form field as an argument: unchanged if its type is text, and otherwise as JSON if it parses."""
    if declared.kind == "Option":
        return _parse_argument(declared.parts[0], text) if text.strip() else None
    if declared.kind not in _TEXT_TYPES:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text if declared.kind == "String" else text.strip()


CORE_TABS: dict[str, Callable[[Backend, str], Row]] = {
    "events": _load_events,
    "interface": _load_interface,
    "call": _load_call,
}
