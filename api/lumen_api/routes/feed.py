"""Serves the feed, which is the rows of any tables in chain order, as signed pages and as Server-Sent Events."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Self

import msgspec
import zstandard
from apiflask import APIBlueprint
from flask import Response, request
from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from lumen_api.backend import backend
from lumen_api.feed import pages, streams
from lumen_api.feed.events import after_event, events_of
from lumen_api.feed.filters import FeedQuery
from lumen_api.feed.pages import FeedResult
from lumen_api.http import feed_shapes, shapes
from lumen_api.http.errors import BadRequestError
from lumen_api.http.parameters import Filtered, JsonObject, clamped
from lumen_api.http.query_strings import FILTERED_TABLE, with_every_value
from lumen_api.http.replies import reply
from lumen_etl.chain.ranges import LAST_LEDGER
from lumen_etl.formats import signatures
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.feed import (
    COLUMNS_MEDIA_TYPE,
    MAX_ROWS,
    Types,
    encode_column_page,
    encode_frame,
    encode_page,
    encode_progress,
    frame_context,
)
from lumen_etl.store.access import server_keys
from lumen_etl.store.schema.columns import CREATED_AT, SHOWN_ORIGIN
from lumen_etl.store.schema.tables import EVENTS, feed_name

routes = APIBlueprint("feed", __name__)

MAX_WAIT_SECS = 60
_STREAM = "text/event-stream"
_Ledger = Annotated[int, Field(ge=0, le=LAST_LEDGER)]
_ANY_NAME = ("event_name", [""])  # In a contract's stream, an empty name is no filter.
_encode = msgspec.json.encode


class Reading(Filtered):
    """Any other parameter is a filter, as on `/tables/{table}`, and can be repeated for any of several values."""

    cursor: Annotated[Cursor | None, PlainValidator(Cursor.parse), WithJsonSchema({"type": "string"})] = None
    """Start after this."""
    from_ledger: _Ledger | None = None
    table: str | None = None
    """Tables, separated by commas."""
    where: JsonObject = None
    """Filters on columns, as a JSON object."""
    filters: JsonObject = None
    """A JSON object of 1-8 labelled filters. A row matches any of them, and lists those in `labels`."""
    fields: str | None = None
    """Columns to keep, separated by commas."""

    @model_validator(mode="after")
    def _check_start_and_labels(self) -> Self:
        if self.from_ledger is not None:
            if self.cursor:
                raise ValueError("give cursor or from_ledger, not both")
            self.cursor = Cursor.before(self.from_ledger)
        if not all(isinstance(one, dict) for one in (self.filters or {}).values()):
            raise ValueError("filters: each label needs a JSON object")
        return self

    def query(self, name: str | None) -> FeedQuery:
        """Returns the feed query that the parameters describe. `name` is the table in the route's path, if any."""
        where, repeated = self.where or {}, with_every_value(self).column_filters
        if twice := where.keys() & repeated.keys():
            raise BadRequestError(f"{min(twice)[:40]} is given twice")
        where = where | repeated
        if name and (self.table or any(one.get("table", name) != name for one in (self.filters or {}).values())):
            raise BadRequestError("table: for several tables, use /v1/rows or /v1/stream")
        tables = [name] if name else _split(self.table)
        fields, known = _split(self.fields), type(self).model_fields
        return backend().db.read(
            lambda reader: FeedQuery.of(reader.tables(), tables, where, self.filters, fields, known)
        )


def _split(names: str | None) -> list[str]:
    """Returns the names in a comma-separated list."""
    return [name.strip() for name in (names or "").split(",") if name.strip()]


class Paging(Reading):
    to_ledger: _Ledger = LAST_LEDGER
    limit: int = Field(MAX_ROWS, ge=1, le=MAX_ROWS)
    wait: float = Field(0, ge=0, le=MAX_WAIT_SECS)
    """Seconds to wait if the cursor cannot move yet."""

    @model_validator(mode="after")
    def _check_ledgers(self) -> Self:
        if (self.from_ledger or 0) > self.to_ledger:
            raise ValueError("from_ledger is after to_ledger")
        return self


class Streaming(Reading):
    from_start: bool = False
    """Without a cursor, start at the feed's start and not at the tip."""
    signed: bool = False
    """Give each frame a `signature` field."""


def _text_field_kinds(query: FeedQuery) -> Types:
    """Returns, for each `event_type`, the column kind of each field that is sent as text and must be parsed."""
    types: Types = {}
    for spec in (filters[0].spec for filters in query.by_table.values()):
        columns = *spec.columns, *SHOWN_ORIGIN, *([CREATED_AT] if spec == EVENTS else [])
        kinds: dict[str, str] = {feed_name(spec, c.name): c.kind for c in columns if c.traits.is_parsed_by_client}
        kinds = {name: kind for name, kind in kinds.items() if name in query.fields or not query.fields}
        types |= dict.fromkeys(["contract", "system"] if spec == EVENTS else [spec.name], kinds)
    return types


def _canonical_query(name: str | None) -> str:
    """Returns the request's query string as signatures cover it. A table in the path counts as `table=name`."""
    return signatures.canonical_query([*request.args.items(multi=True), *([("table", name)] if name else [])])


@routes.get("/v1/tables/<name>/rows")
@routes.get("/v1/rows")
@routes.input(Paging, "query", "parameters")
@routes.output(feed_shapes.FeedPage)
def rows(parameters: Paging, name: str | None = None) -> Response:
    """The rows after a cursor, in chain order. It never passes a ledger that is not indexed.

    With `Accept: application/vnd.lumen.columns+json`, a page may have `columns`, an array for each field, in place of
    `rows`. Without a `limit`, it then holds up to 10,000 rows.
    """
    # Only the type's own name counts, since a reader that accepts `*/*` expects rows.
    accepts_columns = any(kind == COLUMNS_MEDIA_TYPE and quality for kind, quality in request.accept_mimetypes)
    query = replace(parameters.query(name), accepts_columns=accepts_columns)
    limit = parameters.limit if "limit" in parameters.model_fields_set else None
    result = streams.long_poll(query, parameters.cursor, parameters.to_ledger, limit, parameters.wait)
    page = result.to_page(_text_field_kinds(query))
    body = encode_column_page(page, result.columns) if result.columns else encode_page(page)
    content_type = COLUMNS_MEDIA_TYPE if result.columns else "application/json"
    response = Response(body, content_type=content_type, headers={"Vary": "Accept, Accept-Encoding"})
    if "zstd" in request.accept_encodings.values():  # This cuts the bytes to a tenth, and pays even on loopback.
        response.data, response.content_encoding = zstandard.compress(body, level=-3), "zstd"
    response.direct_passthrough = True
    response.headers[signatures.FEED_HEADER] = backend().keys.load_signer().sign("page", _canonical_query(name), body)
    return response


@routes.get("/v1/tables/<name>/stream")
@routes.get("/v1/stream")
@routes.input(Streaming, "query", "parameters")
@routes.output(shapes.Text, content_type=_STREAM)
def stream(parameters: Streaming, name: str | None = None) -> Response:
    """The same rows as Server-Sent Events, from the tip unless a cursor or `Last-Event-ID` says otherwise."""
    query, signer = parameters.query(name), backend().keys.load_signer() if parameters.signed else None
    if resumed := request.headers.get("last-event-id"):
        parameters = Streaming.model_validate({"cursor": resumed})
    query_string = _canonical_query(name)
    start = parameters.cursor or (None if parameters.from_start else backend().db.read(pages.cursor_at_tip, query))

    def frame(event: str, cursor: object, data: bytes) -> bytes:
        frame_id = "" if cursor is None else str(cursor)
        signature = signer and signer.sign("frame", frame_context(event, frame_id, query_string), data)
        return encode_frame(data, event=event, id=frame_id, signature=signature)

    def progress(page: FeedResult) -> bytes:
        return frame("progress", page.cursor, encode_progress(page.to_page()))

    def frames(page: FeedResult) -> Iterator[bytes]:
        yield from (frame("row", row["cursor"], _encode(row)) for row in page.rows)
        if page.rewind:
            yield frame(
                "rewind", None if page.rewind.is_reset else page.rewind.cursor_in_place, _encode(page.to_page().rewind)
            )
        elif page.skipped:
            yield progress(page)

    return streams.stream(
        query, start, frames, progress, opening=frame("types", start, _encode(_text_field_kinds(query)))
    )


@routes.get("/v1/keys")
@routes.output(shapes.SigningKeys)
def keys() -> Response:
    """The Ed25519 keys that sign pages, frames and dumps' manifests."""
    known = dict.fromkeys([backend().keys.load_signer().public_key, *backend().db.write(server_keys.public_keys)])
    return reply({"keys": [{"key_id": signatures.key_id(key), "public_key": key} for key in known]})


class EventStreaming(Filtered):
    cursor: _Ledger | None = None
    """Start after this ledger."""
    cursor_event_id: str | None = None
    """Start after this event."""
    poll_interval: Annotated[int, clamped(60)] = streams.HEARTBEAT_SECS
    """Seconds between keep-alive comments, clamped to 1-60. Events never wait for it."""


@routes.get("/contracts/<contract_id>/events/stream")
@routes.input(EventStreaming, "query", "parameters")
@routes.output(shapes.Text, content_type=_STREAM)
@routes.doc(extensions={FILTERED_TABLE: EVENTS.name})
def contract_stream(contract_id: str, parameters: EventStreaming) -> Response:
    """A contract's events as Server-Sent Events, in Lumenqraph's form."""
    cursor = None if parameters.cursor is None else Cursor.before(parameters.cursor + 1)
    if resumed := request.headers.get("last-event-id") or parameters.cursor_event_id:
        cursor = after_event(resumed)

    def frames(page: FeedResult) -> Iterator[bytes]:
        for row in map(pages.as_rest_event, page.rows):
            data = _encode({"ledger": row["ledger"], "event_id": row["event_id"], "data": row})
            yield encode_frame(data, id=f"{row['ledger']}:{row['event_id']}")

    wanted = {
        name: values
        for name, values in with_every_value(parameters).column_filters.items()
        if (name, values) != _ANY_NAME
    }
    query = events_of(contract_id, wanted, EventStreaming.model_fields)
    return streams.stream(
        query, cursor or backend().db.read(pages.cursor_at_tip, query), frames, heartbeat_secs=parameters.poll_interval
    )
