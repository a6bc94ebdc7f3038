"""Who may make a request, and how often."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, TypeVar

from cachetools import TTLCache
from flask import Flask, current_app, g, request

from lumen_api.access import shares
from lumen_api.access.callers import Caller, Callers
from lumen_api.access.rate_limits import Limiter
from lumen_api.access.shares import Shares, Ticket
from lumen_api.connections import Pool
from lumen_api.http.errors import BadRequestError, UnauthorizedError
from lumen_etl.config.settings import Settings
from lumen_etl.net.hosts import REFUSAL, is_foreign_page, own_hosts
from lumen_etl.store.access import api_keys
from lumen_etl.store.access.api_keys import ApiKey

F = TypeVar("F", bound=Callable[..., Any])
Need = api_keys.Scope | Literal["nothing", "feed"]

KEY_COOKIE = "lumen_key"
_TRUST_SECS = 2
_KEYLESS_LIMIT, _KEYLESS_RPC_LIMIT = 60, 10
# What one caller may have open in a worker: with a key or on this machine, and otherwise.
_REQUESTS, _KEYLESS_REQUESTS = 256, 64
_STREAMS, _KEYLESS_STREAMS = 256, 8
_ALL_STREAMS = 2 * _STREAMS
THREADS = _ALL_STREAMS + 2 * _REQUESTS
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def needs(need: Need) -> Callable[[F], F]:
    """What a route asks of its caller. Unmarked, it is `read`; under `/v1`, `feed`."""

    def mark(view: F) -> F:
        view.need = need  # type: ignore[attr-defined]
        return view

    return mark


class Gate:
    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._settings, self._pool = settings, pool
        self._limiter = Limiter(pool)
        self._callers, self._shares = Callers(self._settings), Shares(_ALL_STREAMS)
        self._known: TTLCache[str, ApiKey | None] = TTLCache(10_000, _TRUST_SECS)
        self._lock = threading.Lock()

    def admit(self, need: Need, *, is_counted: bool = True) -> None:
        caller = self.caller()
        g.key = key = self.key_of(text) if (text := _offered_key()) is not None else None
        self.ticket(caller, key).take_turn()
        if key is None and (text is not None or self._requires_key(need, caller)):
            self.count_keyless()
            problem = "the API key is unknown, expired or revoked" if text is not None else "an API key is required"
            raise UnauthorizedError(problem, _CHALLENGE)
        if key and need != "nothing" and not key.allows(scope := "read" if need == "feed" else need):
            raise UnauthorizedError(f"this needs a key with the scope {scope}", _CHALLENGE)
        if is_counted:
            self._spend(caller, key, is_rpc=need == "rpc")

    def count_keyless(self) -> None:
        """Guessing at keys is limited like any request without one."""
        self._spend(self.caller(), None, is_rpc=False)

    def admit_to_rpc(self) -> None:
        """Once for a request, even if its route did not expect to need RPC."""
        if not g.get("may_use_rpc"):
            self.admit("rpc")
            g.may_use_rpc = True

    def confirm(self) -> None:
        """For a request that outlasts the trust in its key."""
        if g.get("key") and self.key_of(_offered_key() or "") is None:
            raise UnauthorizedError("the API key has expired or been revoked", _CHALLENGE)

    def become_stream(self) -> None:
        """Counts the request as a stream or a long poll from now on."""
        caller = self.caller()
        self.ticket(caller).become_stream(_STREAMS if g.get("key") or caller.is_local else _KEYLESS_STREAMS)

    def caller(self) -> Caller:
        return self._callers.identify(request.environ)

    def ticket(self, caller: Caller, key: ApiKey | None = None, purpose: str = "requests") -> Ticket:
        """Returns the request's ticket. The first call decides whose share the request comes out of."""
        if ticket := shares.current_ticket():
            return ticket
        if key:
            return shares.hold(self._shares.admit(f"key {key.owner}", _REQUESTS))
        limit = _REQUESTS if caller.is_local else _KEYLESS_REQUESTS
        return shares.hold(self._shares.admit(f"{purpose} {caller.is_local} {caller.address}", limit))

    def key_of(self, text: str) -> ApiKey | None:
        key_hash = api_keys.hashed(text)
        with self._lock:
            try:
                return self._known[key_hash]
            except KeyError:
                pass
        # Until its key is known a request has no share, so a flood of guesses needs one of its own.
        name = f"keys {self.caller().address}"
        with nullcontext() if shares.current_ticket() else shares.borrowed(self._shares.admit(name, _REQUESTS)):
            key = self._pool.write(lambda connection: api_keys.use(connection, key_hash))
        with self._lock:
            self._known[key_hash] = key
        return key

    def _requires_key(self, need: Need, caller: Caller) -> bool:
        settings = self._settings
        if need == "feed":
            return settings.require_api_key or not caller.is_local
        only_here = {"nothing": False, "read": False, "rpc": settings.rpc_require_api_key}
        return only_here.get(need, True) or (settings.require_api_key and need != "nothing")

    def _spend(self, caller: Caller, key: ApiKey | None, *, is_rpc: bool) -> None:
        settings, kind = self._settings, "rpc" if is_rpc else "api"
        if key:
            return self._limiter.spend(f"{kind} {key.owner}", key.rate_limit_per_min)
        limit = settings.rpc_route_rate_limit_per_min if is_rpc else settings.anon_rate_limit_per_min
        if limit is None:
            limit = 0 if caller.is_local else _KEYLESS_RPC_LIMIT if is_rpc else _KEYLESS_LIMIT
        return self._limiter.spend(f"{kind} {caller.address}", limit) if limit > 0 else None


def _offered_key() -> str | None:
    environ = request.environ  # Every request comes here, and `headers` takes several times as long.
    if (text := environ.get("HTTP_X_API_KEY")) is not None:
        return str(text).strip()
    scheme, _, text = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() == "bearer":
        return str(text).strip()
    return request.cookies.get(KEY_COOKIE) if "HTTP_COOKIE" in environ and request.blueprint == "explorer" else None


def gate() -> Gate:
    return current_app.extensions["gate"]  # type: ignore[no-any-return]


def install(app: Flask, settings: Settings, own: Gate) -> None:
    app.extensions["gate"] = own
    app.wsgi_app = shares.closing_tickets(app.wsgi_app)  # type: ignore[assignment,method-assign]
    hosts = own_hosts(settings, settings.api_bind_addr)
    origins = {origin.rstrip("/").lower() for origin in settings.cors_allowed_origins}

    @app.before_request
    def check() -> None:
        environ = request.environ
        method = environ["REQUEST_METHOD"].upper()
        if not hosts.fullmatch(environ.get("HTTP_HOST", "localhost")):
            raise BadRequestError(REFUSAL)
        if request.routing_exception or method == "OPTIONS":
            own.ticket(own.caller())  # Even this request can hold a thread, by sending its body slowly.
            return
        # A browser sends a simple POST to any origin, and only hides the answer.
        if method not in ("GET", "HEAD") and is_foreign_page(request.headers.get, settings, origins):
            raise BadRequestError("pages of that origin may not call this server; see CORS_ALLOWED_ORIGINS")
        unmarked: Need = "feed" if request.path.startswith("/v1/") else "read"
        need = getattr(app.view_functions[str(request.endpoint)], "need", unmarked)
        if need == "rpc":
            own.admit_to_rpc()
        elif need != "nothing":
            own.admit(need)
        elif request.blueprint == "probes":
            # A load balancer can have the same address as a flood of other requests, so health checks have a share of
            # their own. They take a turn only to query, so that /livez never waits for the database.
            own.ticket(own.caller(), purpose="health")
        else:
            own.ticket(own.caller()).take_turn()
