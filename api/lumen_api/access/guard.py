"""Admits or refuses each request: it checks the host, the origin, the API key and the rate limit.

An admitted request gets a *ticket*, which is its claim on its caller's share of the worker. It works only while it has
one of that caller's few *turns*. `shares.py` implements both.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, TypeVar
from wsgiref.types import WSGIEnvironment

from flask import Flask, Request, current_app, g, request
from werkzeug.http import parse_cookie

from lumen_api.access import shares
from lumen_api.access.callers import Caller, CallerIdentifier
from lumen_api.access.rate_limits import RateLimiter
from lumen_api.access.shares import Shares, Ticket
from lumen_api.connections import Pool
from lumen_api.http.errors import BadRequestError, UnauthorizedError
from lumen_etl.config.settings import Settings
from lumen_etl.net.hosts import REFUSAL, allowed_host_pattern, is_foreign_page
from lumen_etl.store.access import api_keys
from lumen_etl.store.access.api_keys import ApiKey

F = TypeVar("F", bound=Callable[..., Any])
Need = api_keys.KeyScope | Literal["nothing", "feed"]
"""What a route requires of its caller: a key's scope, `nothing`, or `feed`, which is `read` but needs a key remotely.
"""

KEY_COOKIE = "lumen_key"
_COOKIE_NEEDS = ("read", "feed", "rpc")
_KEY_CACHE_SECS, _MAX_CACHED_KEYS = 2, 10_000
_KEYLESS_LIMIT, _KEYLESS_RPC_LIMIT = 60, 10  # These are requests a minute.
# One caller may have this many open in a worker. A caller on this machine gets as many as one with a key.
_MAX_REQUESTS, _MAX_KEYLESS_REQUESTS = 256, 64
_MAX_STREAMS, _MAX_KEYLESS_STREAMS = 256, 8
_MAX_WORKER_STREAMS = 2 * _MAX_STREAMS
THREADS = _MAX_WORKER_STREAMS + 2 * _MAX_REQUESTS
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def needs(need: Need) -> Callable[[F], F]:
    """Returns a decorator that marks what a route requires. The default is `feed` under `/v1`, and `read` elsewhere."""

    def mark(view: F) -> F:
        view.need = need  # type: ignore[attr-defined]
        return view

    return mark


class Gate:
    """Applies the access rules to the current request. `pool` is for looking up keys and counting rate limits."""

    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._settings, self._pool = settings, pool
        self._limiter = RateLimiter(pool)
        self._callers, self._shares = CallerIdentifier(self._settings), Shares(_MAX_WORKER_STREAMS)
        self._hosts = allowed_host_pattern(settings, settings.api_bind_addr)
        self._keys: dict[bytes, tuple[float, ApiKey | None]] = {}

    def check_host(self, environ: WSGIEnvironment) -> None:
        """Raises unless the request names a host that this server answers to."""
        if not self._hosts.fullmatch(environ.get("HTTP_HOST", "localhost")):
            raise BadRequestError(REFUSAL)

    def admit(self, need: Need) -> None:
        """Does what `admit_caller` does for Flask's request, and sets `g.key` to the caller's API key, or None."""
        self.admit_caller(request.environ, need, partial(setattr, g, "key"))

    def admit_caller(
        self, environ: WSGIEnvironment, need: Need, on_key: Callable[[ApiKey | None], None] | None = None
    ) -> None:
        """Waits for a turn, then raises unless the caller meets `need` and is within its rate limit.

        `on_key` is told the caller's API key, or None, even if the caller is then refused.
        """
        caller = self._callers.identify(environ)
        key = self.key_of(text, caller) if (text := _key_in_request(environ, need)) is not None else None
        if on_key:
            on_key(key)
        self.ticket(caller, key).take_turn()
        if key is None and (text is not None or self._requires_key(need, caller)):
            self._charge_rate_limit(caller, None, is_rpc=False)
            problem = "the API key is unknown, expired or revoked" if text is not None else "an API key is required"
            raise UnauthorizedError(problem, _CHALLENGE)
        if key and need != "nothing" and not key.allows(scope := "read" if need == "feed" else need):
            raise UnauthorizedError(f"this needs a key with the scope {scope}", _CHALLENGE)
        self._charge_rate_limit(caller, key, is_rpc=need == "rpc")

    def count_keyless(self) -> None:
        """Charges the request to the rate limit for callers without a key, which also limits guessing at keys."""
        self._charge_rate_limit(self.caller(), None, is_rpc=False)

    def admit_to_rpc(self) -> None:
        """Raises unless the caller may make this server use RPC. A request is charged for that at most once.

        It is also called in the middle of a request whose route turns out to need RPC.
        """
        if not g.get("may_use_rpc"):
            self.admit("rpc")
            g.may_use_rpc = True

    def recheck_key(self) -> None:
        """Raises if the request's key has since expired or been revoked.

        Streams and long polls call this as they go.
        """
        if g.get("key") and self.key_of(_key_in_request(request.environ, "read") or "") is None:
            raise UnauthorizedError("the API key has expired or been revoked", _CHALLENGE)

    def become_stream(self) -> None:
        """Counts the request as a stream or a long poll from now on."""
        caller = self.caller()
        self.ticket(caller).become_stream(_MAX_STREAMS if g.get("key") or caller.is_local else _MAX_KEYLESS_STREAMS)

    def caller(self) -> Caller:
        return self._callers.identify(request.environ)

    def ticket(self, caller: Caller, key: ApiKey | None = None, purpose: str = "requests") -> Ticket:
        """Returns the request's ticket. The first call decides whose share the request comes out of."""
        if ticket := shares.current_ticket():
            return ticket
        if key:
            return shares.set_current_ticket(self._shares.admit(f"key {key.owner}", _MAX_REQUESTS))
        limit = _MAX_REQUESTS if caller.is_local else _MAX_KEYLESS_REQUESTS
        return shares.set_current_ticket(self._shares.admit(f"{purpose} {caller.is_local} {caller.address}", limit))

    def key_of(self, text: str, caller: Caller | None = None) -> ApiKey | None:
        """Returns the usable API key with this text, or None. Either answer is cached for two seconds."""
        digest = hashlib.blake2s(text.encode()).digest()  # This is quicker than the stored hash, which uses OpenSSL.
        expires_at, key = self._keys.get(digest, (0.0, None))
        if time.monotonic() < expires_at:
            return key
        # Until its key is known a request has no share, so a flood of guesses needs one of its own.
        name = f"keys {(caller or self.caller()).address}"
        with (
            nullcontext()
            if shares.current_ticket()
            else shares.temporary_ticket(self._shares.admit(name, _MAX_REQUESTS))
        ):
            key = self._pool.write(lambda connection: api_keys.authenticate(connection, api_keys.hash_key(text)))
        if len(self._keys) >= _MAX_CACHED_KEYS:
            self._keys.clear()
        self._keys[digest] = time.monotonic() + _KEY_CACHE_SECS, key
        return key

    def _requires_key(self, need: Need, caller: Caller) -> bool:
        settings = self._settings
        if need == "feed":
            return settings.require_api_key or not caller.is_local
        requires_key = {"nothing": False, "read": False, "rpc": settings.rpc_require_api_key}
        return requires_key.get(need, True) or (settings.require_api_key and need != "nothing")

    def _charge_rate_limit(self, caller: Caller, key: ApiKey | None, *, is_rpc: bool) -> None:
        """Counts one request against the key's limit, or without a key against the address's. Raises if it is over."""
        settings, kind = self._settings, "rpc" if is_rpc else "api"
        if key:
            return self._limiter.spend(f"{kind} {key.owner}", key.rate_limit_per_min)
        limit = settings.rpc_route_rate_limit_per_min if is_rpc else settings.anon_rate_limit_per_min
        if limit is None:
            limit = 0 if caller.is_local else _KEYLESS_RPC_LIMIT if is_rpc else _KEYLESS_LIMIT
        return self._limiter.spend(f"{kind} {caller.address}", limit) if limit > 0 else None


def _key_in_request(environ: WSGIEnvironment, need: Need) -> str | None:
    """Returns the API key from the request's headers, or else from the explorer's cookie. None means no key.

    A browser sends the cookie unasked, so it counts only for routes that change nothing.
    """
    # Every request comes here, and `request.headers` is several times slower than `environ`.
    if (text := environ.get("HTTP_X_API_KEY")) is not None:
        return str(text).strip()
    scheme, _, text = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() == "bearer":
        return str(text).strip()
    return parse_cookie(environ).get(KEY_COOKIE) if "HTTP_COOKIE" in environ and need in _COOKIE_NEEDS else None


def gate() -> Gate:
    """Returns the gate of the Flask application that is handling the current request."""
    return current_app.extensions["gate"]  # type: ignore[no-any-return]


def checker(app: Flask, settings: Settings, request_gate: Gate) -> Callable[[Request], None]:
    """Returns a function that makes a request to `app` pass `request_gate`. It must run before the request's route."""
    origins = {origin.rstrip("/").lower() for origin in settings.cors_allowed_origins}

    def check(current: Request) -> None:
        environ = current.environ
        method = environ["REQUEST_METHOD"].upper()
        request_gate.check_host(environ)
        if current.routing_exception or method == "OPTIONS":
            request_gate.ticket(
                request_gate.caller()
            )  # Even this request can hold a thread, by sending its body slowly.
            return
        # CORS does not stop a browser from sending a simple POST to any origin. It only hides the reply.
        if method not in ("GET", "HEAD") and is_foreign_page(current.headers.get, settings, origins):
            raise BadRequestError("pages of that origin may not call this server; see CORS_ALLOWED_ORIGINS")
        default_need: Need = "feed" if current.path.startswith("/v1/") else "read"
        need = getattr(app.view_functions[str(current.endpoint)], "need", default_need)
        if need == "rpc":
            request_gate.admit_to_rpc()
        elif need != "nothing":
            request_gate.admit(need)
        elif current.blueprint == "probes":
            # A load balancer can have the same address as a flood of other requests, so health checks have a share of
            # their own. They take a turn only to query, so that /livez never waits for the database.
            request_gate.ticket(request_gate.caller(), purpose="health")
        else:
            request_gate.ticket(request_gate.caller()).take_turn()

    return check
