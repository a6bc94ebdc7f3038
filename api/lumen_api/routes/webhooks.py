"""Serves the routes for webhook subscriptions. Each subscription is visible only to the API key that made it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal, Self, TypeVar
from urllib.parse import urlsplit
from uuid import UUID

import msgspec
from apiflask import APIBlueprint
from flask import Response, g
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from lumen_api.access.guard import needs
from lumen_api.backend import backend
from lumen_api.feed import pages
from lumen_api.http import feed_shapes, shapes
from lumen_api.http.errors import BadRequestError, NotFoundError, NotIndexedError
from lumen_api.http.parameters import Parameters, Time, clamped
from lumen_api.http.replies import Row, reply
from lumen_api.reader import Reader
from lumen_api.routes.admin import requested_grace_seconds
from lumen_api.webhooks import deliveries, expiries, subscriptions, targets
from lumen_api.webhooks.subscriptions import Subscription
from lumen_api.webhooks.terms import Terms
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.formats.cursors import Cursor
from lumen_etl.store.coverage.frontier import GapPolicy
from lumen_etl.store.postgres.database import Connection

T = TypeVar("T")

routes = APIBlueprint("webhooks", __name__)


def _as_text(since: object) -> object:
    """Turns a ledger number that was given as a JSON integer into text."""
    return str(since) if type(since) is int else since


class NewWebhook(Terms):
    since: Annotated[str, Field(max_length=100), BeforeValidator(_as_text, json_schema_input_type=str | int)] | None = (
        None
    )
    """`last N` rows, a ledger or a time. Unset, only later rows are sent."""


class Changes(Parameters):
    """Any of a subscription's terms. Absent keeps, and null clears."""

    model_config = ConfigDict(extra="allow")

    active: bool | None = Field(None, strict=True)


class DeliveryPaging(Parameters):
    limit: Annotated[int, clamped(500)] = 50
    offset: Annotated[int, AfterValidator(lambda offset: min(max(offset, 0), 2**62))] = 0
    status: Literal["delivered", "failed", "pending"] | None = None


class Redrive(Parameters):
    since: Time | None = None


class Replay(Parameters):
    from_ledger: int = Field(ge=FIRST_LEDGER, le=LAST_LEDGER)
    to_ledger: int = Field(ge=FIRST_LEDGER, le=LAST_LEDGER)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.from_ledger > self.to_ledger:
            raise ValueError("from_ledger is after to_ledger")
        return self


def _with_subscription(webhook_id: str, work: Callable[[Subscription], T]) -> T:
    """Returns `work(subscription)`, run in one transaction. Raises `NotFoundError` unless the caller owns it."""

    def run(connection: Connection) -> T:
        with connection.transaction():
            subscription = Subscription(connection, g.key.owner, subscription_id)
            subscription.describe()
            return work(subscription)

    try:
        subscription_id = UUID(webhook_id)
    except ValueError:
        raise NotFoundError("no such webhook") from None
    return backend().db.write(run)


def _subscription_reply(subscription: Row) -> Response:
    return reply(backend().db.read(subscriptions.with_indexing_status, subscription))


def _check_terms(terms: Terms, old: Terms | None = None) -> None:
    """Raises `BadRequestError` if the terms are not valid.

    A URL with a forbidden IP address is refused here. A host name can only be checked each time a delivery is sent.
    `old` are the terms that these replace.
    """
    with suppress(ValueError):
        if not targets.is_allowed(urlsplit(terms.url).hostname or "", backend().settings.webhook_allow_private_targets):
            raise BadRequestError(f"url: {targets.REFUSAL}")
    try:
        if terms.kind == "expiry":
            backend().db.read(expiries.check_terms, terms)
        else:
            terms.check(backend().db.read(Reader.tables), old)
    except NotFoundError as error:
        raise BadRequestError(str(error)) from None


@routes.post("/webhooks")
@needs("webhooks")
@routes.input(NewWebhook, "json", "body")
@routes.output(shapes.IssuedWebhook)
def create(body: NewWebhook) -> Response:
    """Subscribes. The secret is shown only now."""
    terms, services = Terms.model_validate(body.model_dump(exclude={"since"})), backend()
    _check_terms(terms)
    start = services.db.read(subscriptions.starting_cursor, terms, body.since)
    return _subscription_reply(
        services.db.write(subscriptions.create, g.key.owner, terms, start, services.keys.load_webhook_box())
    )


@routes.get("/webhooks")
@needs("webhooks")
@routes.output(shapes.Webhooks)
def listed() -> Response:
    """This key's subscriptions, newest first."""
    found = backend().db.write(subscriptions.list_for_owner, g.key.owner)
    return reply(backend().db.read(lambda reader: [subscriptions.with_indexing_status(reader, one) for one in found]))


@routes.get("/webhooks/<webhook_id>")
@needs("webhooks")
@routes.output(shapes.Webhook)
def show(webhook_id: str) -> Response:
    """One subscription."""
    return _subscription_reply(_with_subscription(webhook_id, Subscription.describe))


@routes.patch("/webhooks/<webhook_id>")
@needs("webhooks")
@routes.input(Changes, "json", "body")
@routes.output(shapes.Webhook)
def change(webhook_id: str, body: Changes) -> Response:
    """Changes, pauses or resumes a subscription. A paused one keeps its place."""

    def apply(subscription: Subscription) -> Row:
        old = subscription.terms()
        terms = Terms.model_validate(old.model_dump() | (body.model_extra or {}))
        if (terms.kind, terms.table) != (old.kind, old.table):
            raise BadRequestError("kind and table cannot be changed; make another subscription")
        if terms != old:
            _check_terms(terms, old)
        return subscription.change(terms, body.active)

    return _subscription_reply(_with_subscription(webhook_id, apply))


@routes.delete("/webhooks/<webhook_id>")
@needs("webhooks")
@routes.output(shapes.AnyObject)
def delete(webhook_id: str) -> Response:
    """Deletes a subscription and its deliveries."""
    _with_subscription(webhook_id, Subscription.delete)
    return reply({"deleted": webhook_id})


@routes.get("/webhooks/<webhook_id>/deliveries")
@needs("webhooks")
@routes.input(DeliveryPaging, "query", "paging")
@routes.output(shapes.Deliveries)
def list_deliveries(webhook_id: str, paging: DeliveryPaging) -> Response:
    """A subscription's deliveries, newest first."""
    return reply(
        _with_subscription(
            webhook_id,
            lambda subscription: deliveries.list_page(subscription.connection, subscription.id, **paging.model_dump()),
        )
    )


@routes.post("/webhooks/<webhook_id>/rotate-secret")
@needs("webhooks")
@routes.output(shapes.RotatedSecret)
def rotate_secret(webhook_id: str) -> Response:
    """Issues a new secret. For `grace_seconds`, deliveries are signed with both."""
    services, given = backend(), requested_grace_seconds()
    grace = services.settings.webhook_secret_grace_secs if given is None else given
    secret, until = _with_subscription(
        webhook_id, lambda subscription: subscription.rotate(services.keys.load_webhook_box(), grace)
    )
    message = "Store this secret now. Until the previous one ends, it signs in X-Lumenqraph-Signature-Next."
    return reply({"id": webhook_id, "secret": secret, "previous_secret_valid_until": until, "message": message})


@routes.post("/webhooks/<webhook_id>/redrive")
@needs("webhooks")
@routes.input(Redrive, "query", "choice")
@routes.output(shapes.AnyObject)
def redrive(webhook_id: str, choice: Redrive) -> Response:
    """Makes failed deliveries pending again."""
    return reply(
        {
            "redriven": _with_subscription(
                webhook_id,
                lambda subscription: deliveries.redrive(subscription.connection, subscription.id, choice.since),
            )
        }
    )


@routes.post("/webhooks/<webhook_id>/replay")
@needs("webhooks")
@routes.input(Replay, "json", "body")
@routes.output(feed_shapes.LedgerRange)
def replay(webhook_id: str, body: Replay) -> Response:
    """Sends a range of ledgers again."""
    span = Span(body.from_ledger, body.to_ledger)

    def start(reader: Reader, terms: Terms) -> Cursor:
        if terms.kind == "expiry":
            raise BadRequestError("a subscription of the kind `expiry` has no ledgers to replay; use redrive")
        query = terms.query(reader.tables())
        frontier = pages.frontier_of(reader, query)
        if missing := Ranges([span]) - pages.readable(frontier, query, GapPolicy.PASS_HOLES).readable:
            raise NotIndexedError(f"ledgers {missing} are not indexed")
        return frontier.issue(Cursor.before(span.first))

    _with_subscription(
        webhook_id, lambda subscription: subscription.replay(backend().db.read(start, subscription.terms()), span)
    )
    return reply(body.model_dump())


@routes.post("/webhooks/<webhook_id>/reenable")
@needs("webhooks")
@routes.output(shapes.AnyObject)
def reenable(webhook_id: str) -> Response:
    """Resumes a subscription that failures disabled."""

    def apply(subscription: Subscription) -> bool:
        return bool(
            subscription.describe()["auto_disabled_at"] and subscription.change(subscription.terms(), active=True)
        )

    return reply({"reenabled": _with_subscription(webhook_id, apply)})


@routes.post("/webhooks/<webhook_id>/test")
@needs("webhooks")
@routes.output(shapes.Ping)
def ping(webhook_id: str) -> Response:
    """Sends a signed ping now."""
    from lumen_api.webhooks.sending import Result, Sender

    services, endpoint = (
        backend(),
        _with_subscription(
            webhook_id, lambda subscription: deliveries.endpoint_of(subscription.connection, subscription.id)
        ),
    )
    body = msgspec.json.encode({"type": "ping", "subscription_id": endpoint.subscription, "sent_at": datetime.now(UTC)})

    async def send() -> Result:
        async with Sender(services.settings, services.keys.load_webhook_box()) as sender:
            return await sender.send(deliveries.Delivery(0, 1, "ping", body, endpoint))

    with services.outbound.slot():
        started = time.monotonic()
        status, error = asyncio.run(send())
    outcome = {"status": status, "latency_ms": round((time.monotonic() - started) * 1000), "success": not error}
    return reply(outcome | ({"error": error} if error else {}))
