"""Who may make a request, and how often."""

import ipaddress
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from cachetools import TTLCache
from flask import Flask, current_app, g, request

from lumen_api.backend import WAITING_REQUESTS, Backend
from lumen_api.errors import BadRequestError, RateLimitedError, UnauthorizedError
from lumen_api.limits import Limiter
from lumen_etl.hosts import REFUSAL, is_loopback, own_hosts
from lumen_etl.store import keys
from lumen_etl.store.keys import Key

F = TypeVar("F", bound=Callable[..., Any])
Need = keys.Scope | Literal["nothing", "feed"]

KEY_COOKIE = "lumen_key"
_TRUST_SECS = 2
_KEYLESS_LIMIT, _KEYLESS_RPC_LIMIT = 60, 10
_KEYLESS_WAITS = 8
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def needs(need: Need) -> Callable[[F], F]:
    """What a route asks of its caller. Unmarked, it is `read`; under `/v1`, `feed`."""

    def mark(view: F) -> F:
        view.need = need  # type: ignore[attr-defined]
        return view

    return mark


class Gate:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._settings = backend, backend.settings
        self._limiter = Limiter(backend)
        self._is_local = is_loopback(self._settings.api_bind_addr)
        self._known: TTLCache[str, Key | None] = TTLCache(10_000, _TRUST_SECS)
        self._waiting: list[str | None] = []
        self._lock = threading.Lock()

    def admit(self, need: Need, *, is_counted: bool = True) -> None:
        g.key = key = self.key_of(text) if (text := _offered_key()) is not None else None
        if key is None and (text is not None or self._requires_key(need)):
            self.count_keyless()
            problem = "the API key is unknown, expired or revoked" if text is not None else "an API key is required"
            raise UnauthorizedError(problem, _CHALLENGE)
        if key and need != "nothing" and not key.allows(scope := "read" if need == "feed" else need):
            raise UnauthorizedError(f"this needs a key with the scope {scope}", _CHALLENGE)
        if is_counted:
            self._spend(key, is_rpc=need == "rpc")

    def count_keyless(self) -> None:
        """Guessing at keys is limited like any request without one."""
        self._spend(None, is_rpc=False)

    def admit_to_rpc(self) -> None:
        """Once for a request, even if its route did not expect to need RPC."""
        if not g.get("may_use_rpc"):
            self.admit("rpc")
            g.may_use_rpc = True

    def confirm(self) -> None:
        """For a request that outlasts the trust in its key."""
        if g.get("key") and self.key_of(_offered_key() or "") is None:
            raise UnauthorizedError("the API key has expired or been revoked", _CHALLENGE)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A place for a stream or a long poll, each of which holds a thread."""
        stranger = None if g.get("key") or self._is_local else self._caller()
        with self._lock:
            if len(self._waiting) >= WAITING_REQUESTS or (stranger and self._waiting.count(stranger) >= _KEYLESS_WAITS):
                raise RateLimitedError("too many streams and long polls are open", {"Retry-After": "5"})
            self._waiting.append(stranger)
        try:
            yield
        finally:
            with self._lock:
                self._waiting.remove(stranger)

    def key_of(self, text: str) -> Key | None:
        key_hash = keys.hashed(text)
        with self._lock:
            try:
                return self._known[key_hash]
            except KeyError:
                pass
        key = self._backend.write(keys.use, key_hash)
        with self._lock:
            self._known[key_hash] = key
        return key

    def _requires_key(self, need: Need) -> bool:
        settings = self._settings
        only_here = {"nothing": False, "read": False, "rpc": settings.rpc_require_api_key, "feed": not self._is_local}
        return only_here.get(need, True) or (settings.require_api_key and need != "nothing")

    def _spend(self, key: Key | None, *, is_rpc: bool) -> None:
        settings, kind = self._settings, "rpc" if is_rpc else "api"
        if key:
            return self._limiter.spend(f"{kind} {key.owner}", key.rate_limit_per_min)
        limit = settings.rpc_route_rate_limit_per_min if is_rpc else settings.anon_rate_limit_per_min
        if limit is None:
            limit = 0 if self._is_local else _KEYLESS_RPC_LIMIT if is_rpc else _KEYLESS_LIMIT
        return self._limiter.spend(f"{kind} {self._caller()}", limit) if limit > 0 else None

    def _caller(self) -> str:
        """Only the last forwarded address is the proxy's own word. One IPv6 subscriber has a whole /64."""
        forwarded = request.headers.get("x-forwarded-for", "") if self._settings.rate_limit_trust_xff else ""
        for text in (forwarded.rpartition(",")[2].strip(), request.remote_addr or ""):
            try:
                address = ipaddress.ip_address(text)
            except ValueError:
                continue
            if isinstance(address, ipaddress.IPv4Address):
                return str(address)
            return str(address.ipv4_mapped or ipaddress.IPv6Address(int(address) >> 64 << 64))
        return "unknown"


def _offered_key() -> str | None:
    if (text := request.headers.get("x-api-key")) is not None:
        return text.strip()
    scheme, _, text = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return text.strip()
    return request.cookies.get(KEY_COOKIE) if request.blueprint == "explorer" else None


def gate() -> Gate:
    return current_app.extensions["gate"]  # type: ignore[no-any-return]


def install(app: Flask, backend: Backend) -> None:
    app.extensions["gate"] = own = Gate(backend)
    backend.admit_to_rpc = own.admit_to_rpc
    hosts = own_hosts(backend.settings, backend.settings.api_bind_addr)
    origins = {origin.rstrip("/").lower() for origin in backend.settings.cors_allowed_origins}

    @app.before_request
    def check() -> None:
        method = request.method
        if not hosts.fullmatch(request.environ.get("HTTP_HOST", "localhost")):
            raise BadRequestError(REFUSAL)
        if request.routing_exception or method == "OPTIONS":
            return
        # A browser sends a simple POST to any origin, and only hides the answer.
        is_foreign = method not in ("GET", "HEAD") and request.headers.get("sec-fetch-site") in (
            "cross-site",
            "same-site",
        )
        if is_foreign and not origins & {"*", request.headers.get("origin", "").lower()}:
            raise BadRequestError("pages of that origin may not call this server; see CORS_ALLOWED_ORIGINS")
        unmarked: Need = "feed" if request.path.startswith("/v1/") else "read"
        need = getattr(app.view_functions[str(request.endpoint)], "need", unmarked)
        if need == "rpc":
            own.admit_to_rpc()
        elif need != "nothing":
            own.admit(need)
