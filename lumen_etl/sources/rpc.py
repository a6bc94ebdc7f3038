"""A client for Stellar RPC, with retries and failover. Messages name servers by number, since a URL can hold a key."""

import logging
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import httpx
import msgspec
import stamina

from lumen_etl import __version__
from lumen_etl.chain.networks import Network
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ChainError, SourceError
from lumen_etl.net.redaction import redact
from lumen_etl.net.retry_after import retry_after_secs
from lumen_etl.net.tls import tls_context

T = TypeVar("T")

_log = logging.getLogger(__name__)

MAX_REPLY_BYTES = 512 << 20
TIP_SKEW = 3  # Nodes behind one address can differ by this many ledgers.
_ATTEMPTS = 10
_OVER_TIME_BUDGET = -32001
_BAD_REQUEST = (-32601, -32602)
_STALE = "since last known ledger closed"
_LEDGER_RANGE = re.compile(r"ledger range: (\d+) - (\d+)|oldest ledger: (\d+) and the latest ledger: (\d+)")


class Health(msgspec.Struct, rename="camel", frozen=True):
    """The range of ledgers that a server has."""

    latest_ledger: int
    oldest_ledger: int
    is_stale: bool = False
    """Whether the server's newest ledger closed long ago, so that the network may be well past it."""


class RpcError(SourceError):
    """A failure that another try, or another server, may get past."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.too_old_elsewhere: RpcError | None = None


class RefusedError(RpcError):
    """The server will not take this request, however often it is sent."""


class TooSlowError(RpcError):
    """The reply took too long or was too large. A smaller page may work."""


class TooOldError(RefusedError):
    """The ledger has left the server's retention window."""

    def __init__(self, message: str, bounds: Health | None = None) -> None:
        super().__init__(message)
        self.bounds = bounds


class _StaleError(RefusedError):
    """The server calls itself unhealthy because it is behind the network. The ledgers that it has are still good."""

    def __init__(self, message: str, server: int, health: Health) -> None:
        super().__init__(message)
        self.server, self.health = server, health


class _NetworkReply(msgspec.Struct, rename="camel"):
    passphrase: str
    protocol_version: int = 0


class _Fault(msgspec.Struct):
    code: int = 0
    message: str = ""


class _Reply(msgspec.Struct, Generic[T]):
    result: T | None = None
    error: _Fault | None = None


class RpcClient:
    """Calls one or more RPC servers of a network, preferring the one that answered last."""

    def __init__(
        self,
        urls: Sequence[str],
        network: Network | None = None,
        *,
        headers: Mapping[str, str] = {},
        timeout: float = 30,
        attempts: int = _ATTEMPTS,
    ) -> None:
        self._urls, self._attempts = urls, attempts
        self._counts: Counter[str] = Counter()
        self._secrets = [*urls, *headers.values()]
        headers = {"user-agent": f"lumen-etl/{__version__}", **headers}
        self._http = httpx.Client(headers=headers, timeout=timeout, verify=tls_context())
        self._network = network
        self._verified: set[int] = set()
        self._preferred = 0
        self._was_stale = False
        self._paused_until = [0.0] * len(urls)

    @classmethod
    def of(
        cls, settings: Settings, urls: Sequence[str], network: Network | None, *, patient: bool = True
    ) -> "RpcClient | None":
        """Returns a client for the URLs as the settings configure it, or None if there is no URL.

        A client that is not `patient` gives up after two attempts. It suits work that someone waits on, or that is
        redone later.
        """
        if not urls:
            return None
        headers = settings.rpc_headers if settings.rpc_url else {}  # A provider's key is not for the public servers.
        attempts = _ATTEMPTS if patient else 2
        return cls(urls, network, headers=headers, timeout=settings.rpc_timeout_secs, attempts=attempts)

    def network(self) -> Network:
        """Returns the network that was given, or else asks the servers which one they are on."""
        if self._network is None:
            self.call("getNetwork", None, _NetworkReply)
        assert self._network
        return self._network

    def protocol(self) -> int:
        """Returns the protocol of the server's newest ledger."""
        return self.call("getNetwork", None, _NetworkReply).protocol_version

    def health(self) -> Health:
        """Returns the ledgers of a healthy server or, if there is none, of the stale one that is furthest ahead."""
        try:
            health = self.call("getHealth", None, Health)
        except _StaleError as error:
            if not self._was_stale:
                _log.warning("%s; going on with the ledgers that it has", error)
            self._preferred, health = error.server, error.health
        self._was_stale = health.is_stale
        return health

    def call(
        self,
        method: str,
        params: Mapping[str, Any] | None,
        result: type[T],
        *,
        ledger: int = 0,
        can_shrink: bool = False,
    ) -> T:
        """Calls a method, with retries and failover, and decodes its reply as `result`.

        `ledger` is the ledger at which the request starts, which tells "too old" from "too new". With `can_shrink`,
        TooSlowError is raised at once, so that the caller can ask for a smaller page.
        """

        def backoff(error: BaseException) -> bool | float:
            if not isinstance(error, RpcError) or isinstance(error, RefusedError):
                return False
            if can_shrink and isinstance(error, TooSlowError):
                return False
            _log.warning("%s; trying again", error)
            return error.retry_after or True

        retry = stamina.retry(on=backoff, attempts=self._attempts, timeout=None, wait_initial=0.05, wait_jitter=0.05)
        try:
            return retry(self._try_each_server)(method, params, result, ledger, can_shrink)
        except RpcError as error:
            # If one server said "too old" and the others stayed down, that answer is the best there is.
            raise error.too_old_elsewhere or error from None

    def _try_each_server(
        self, method: str, params: Mapping[str, Any] | None, result: type[T], ledger: int, can_shrink: bool
    ) -> T:
        """Sends the request to each server in turn, and returns the first answer or raises the most useful failure."""
        failures: list[RpcError] = []
        for server in [(self._preferred + step) % len(self._urls) for step in range(len(self._urls))]:
            if (pause := self._paused_until[server] - time.monotonic()) > 0:
                failures.append(RpcError(f"{self._name(server)} asked for a pause", pause))
                continue
            try:
                self._counts["rpc_calls"] += 1
                self._verify_network(server)
                answer = self._request(server, method, params, result, ledger)
            except RpcError as error:
                self._counts["rpc_errors"] += 1
                if can_shrink and isinstance(error, TooSlowError):
                    raise
                self._paused_until[server] = time.monotonic() + (error.retry_after or 0)
                failures.append(error)
            else:
                if failures:
                    _log.warning("%s; using %s", failures[0], self._name(server))
                self._preferred = server
                return answer
        if stale := [error for error in failures if isinstance(error, _StaleError)]:
            raise max(stale, key=lambda error: error.health.latest_ledger)
        # A failure that a retry may get past comes first, and then the one with the shortest wait.
        best = min(
            failures, key=lambda e: (isinstance(e, RefusedError), not isinstance(e, TooOldError), e.retry_after or 0)
        )
        best.too_old_elsewhere = next((e for e in failures if isinstance(e, TooOldError)), None)
        raise best

    def redact(self, text: str) -> str:
        return redact(text, self._secrets)

    def take_counts(self) -> Counter[str]:
        """Returns the numbers of calls and errors since the last time, and resets them."""
        counts, self._counts = self._counts, Counter()
        return counts

    def move_on(self) -> None:
        """Prefers the next server from now on. It is for a server that answers but has stopped advancing."""
        self._preferred = (self._preferred + 1) % len(self._urls)

    def _name(self, server: int) -> str:
        return "the RPC server" if len(self._urls) == 1 else f"RPC server {server + 1}"

    def _verify_network(self, server: int) -> None:
        """Checks, once for each server, that it is on the expected network."""
        if server not in self._verified:
            found = Network(self._request(server, "getNetwork", None, _NetworkReply, 0).passphrase)
            self._network = self._network or found
            if found != self._network:
                raise ChainError(f"{self._name(server)} is on {found}, not {self._network}")
            self._verified.add(server)

    def _request(self, server: int, method: str, params: Mapping[str, Any] | None, result: type[T], ledger: int) -> T:
        """Sends one request to one server. Returns the decoded result, or raises the RpcError that fits the failure."""
        context = f"{method} on {self._name(server)}"
        request = {"jsonrpc": "2.0", "id": 1, "method": method, **({"params": params} if params else {})}
        response, body = self._post(server, request, context)
        is_ok = response.status_code == 200
        try:
            # Decoding is not strict, because times come as numbers from some methods and as strings from others.
            reply = msgspec.json.decode(body, type=_Reply[result], strict=False)  # type: ignore[valid-type]
        except msgspec.MsgspecError as error:
            if is_ok:
                problem = f"{context} gave a reply that is not what Stellar RPC 23 or later gives: {error}"
                raise RpcError(problem) from None
            reply = _Reply()
        if is_ok and reply.result is not None:
            return reply.result
        outcome = "failed" if is_ok else f"got HTTP {response.status_code}"
        if not is_ok and reply.error is None:
            raise _http_error(response, f"{context} {outcome}")
        fault = reply.error or _Fault(message="an empty reply")
        message = f"{context} {outcome}: {self.redact(fault.message)[:300]}"
        if method == "getHealth" and _STALE in fault.message:
            raise _StaleError(message, server, self._bounds_of(server))
        self._counts["rpc_errors_32001"] += fault.code == _OVER_TIME_BUDGET
        raise _error_of(fault, response, message, ledger)

    def _bounds_of(self, server: int) -> Health:
        """Returns a stale server's ledger range, which it withholds from `getHealth` but gives in `getEvents`."""
        try:
            bounds = self._request(server, "getEvents", {"startLedger": 1, "pagination": {"limit": 1}}, Health, 1)
        except TooOldError as error:
            if error.bounds is None:
                raise
            bounds = error.bounds
        return msgspec.structs.replace(bounds, is_stale=True)

    def _post(self, server: int, request: Mapping[str, Any], context: str) -> tuple[httpx.Response, bytearray]:
        """Posts a request, and returns the response with its body. `context` begins any error's message."""
        try:
            with self._http.stream("POST", self._urls[server], json=request) as response:
                body = bytearray()
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > MAX_REPLY_BYTES:
                        raise TooSlowError(f"{context} gave more than the limit of {MAX_REPLY_BYTES >> 20} MiB")
                return response, body
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            kind = TooSlowError if isinstance(error, httpx.ReadTimeout) else RpcError
            raise kind(f"{context} failed: {type(error).__name__}: {self.redact(str(error))}") from None


def _error_of(fault: _Fault, response: httpx.Response, message: str, ledger: int) -> RpcError:
    """Returns the exception for a JSON-RPC error, for a request that started at `ledger`.

    Some providers wrap the server's error in HTTP 400 or 500. It then means what it would have meant in a 200.
    """
    if retained := _LEDGER_RANGE.search(fault.message):
        oldest, latest = map(int, filter(None, retained.groups()))
        # The same error means too old and too new. A node behind the others will catch up.
        return TooOldError(message, Health(latest, oldest)) if ledger < oldest else RpcError(message)
    if fault.code == _OVER_TIME_BUDGET or "limit must not exceed" in fault.message:
        return TooSlowError(message)
    if response.status_code not in (200, 400, 500):
        return _http_error(response, message)
    return (
        RefusedError(message) if fault.code in _BAD_REQUEST else RpcError(message, retry_after_secs(response.headers))
    )


def _http_error(response: httpx.Response, message: str) -> RpcError:
    """Returns the exception for an HTTP status, by whether a smaller page or a retry may help."""
    status = response.status_code
    if status in (413, 504):
        kind: type[RpcError] = TooSlowError
    else:
        kind = RpcError if status in (408, 429) or status >= 500 else RefusedError
    return kind(message, retry_after_secs(response.headers))
