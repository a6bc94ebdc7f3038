"""Serves a simulated Stellar RPC over HTTP, and injects faults on request."""

import random
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, Literal, Self

import msgspec

from lumen_etl.config.settings import host_and_port
from lumen_etl.testing.chain import Ledgers
from lumen_etl.testing.rpc_methods import INVALID_REQUEST, History, Node, RpcFault
from lumen_etl.testing.rpc_state import Function

_MAX_BODY_BYTES = 512 << 10
_MAX_RESPONSE_BYTES = 64 << 10  # It is small, so that a short simulated chain meets pages that are cut.
_OVER_TIME_BUDGET = -32001, "request exceeded processing limit threshold"
_HTTP_FAULTS = {
    "rate_limit": (429, b"Too Many Requests"),
    "bad_gateway": (502, b"<html><body><h1>502 Bad Gateway</h1></body></html>"),
    "busy": (503, b""),
    "gateway_timeout": (504, b""),
}
_RPC_FAULTS = {"over_time_budget": _OVER_TIME_BUDGET, "database_error": (INVALID_REQUEST, "database is locked")}
FAULTS = (*_HTTP_FAULTS, *_RPC_FAULTS, "cut_body", "hang_up")


class DevRpc:
    """A simulated Stellar RPC server. It runs inside a `with` block, and its attributes can be changed meanwhile."""

    def __init__(
        self,
        ledgers: Ledgers,
        *,
        bind: str | None = None,
        retention: int = 120_960,
        fault_rate: float = 0,
        fault_seed: int = 0,
        version: Literal[23, 30] = 30,
        node_seed: int | None = 1,
    ) -> None:
        if version not in (23, 30):
            raise ValueError(f"the dev network behaves as Stellar RPC 23 or 30, not {version!r}")
        self.version = version
        self.node_seed = node_seed
        """Decides the first node's order of an operation's storage changes, and each further node takes the next
        seed. None keeps the order they were given in."""
        self.max_response_bytes = _MAX_RESPONSE_BYTES if version >= 30 else None
        """A page of `getEvents` or `getLedgers` ends below its limit when its items would exceed this."""
        self.latency_secs = 0
        """How long ago the nodes say that their newest ledger closed. Above 30, `getHealth` fails."""
        self.retention = retention
        self.fault_rate = fault_rate
        """The share of requests that meet a random fault."""
        self.node_lags = [0]
        """Requests go in turn to nodes that are this many ledgers behind."""
        self.slow_above_ledgers: int | None = None
        """`getLedgers` runs over its time budget for a larger limit."""
        self.functions: dict[tuple[str, str], Function] = {}
        """What `simulateTransaction` runs, by contract and function name."""
        self.calls: Counter[str] = Counter()
        self.is_closed = False
        self.replace_chain(ledgers)
        self._queued: list[tuple[str, str | None]] = []
        self._turns, self._random, self._lock = count(), random.Random(fault_seed), threading.Lock()
        self._server = ThreadingHTTPServer(host_and_port(bind) if bind else ("127.0.0.1", 0), _Handler)
        self._server.rpc = self  # type: ignore[attr-defined]
        self.url = "http://{}:{}".format(*self._server.socket.getsockname())

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self.is_closed = True

    def replace_chain(self, ledgers: Ledgers) -> None:
        """Serves other ledgers from now on, as a server does after a testnet reset."""
        self._history = History(ledgers)

    def fail_next(self, fault: str, *, times: int = 1, method: str | None = None) -> None:
        """Makes the next requests, or the next ones for `method`, meet a fault from FAULTS."""
        if fault not in FAULTS:
            raise ValueError(f"there is no fault {fault!r}; the faults are {', '.join(FAULTS)}")
        with self._lock:
            self._queued += [(fault, method)] * min(times, 10_000)

    @property
    def pending_faults(self) -> int:
        return len(self._queued)

    def take_fault(self, method: str) -> str | None:
        """Counts a call, and returns the fault that it must meet, if any: a queued one, or else a random one."""
        with self._lock:
            self.calls[method] += 1
            if self.is_closed:
                return "hang_up"
            for queued in self._queued:
                if queued[1] in (None, method):
                    self._queued.remove(queued)
                    return queued[0]
            return self._random.choice(FAULTS) if self._random.random() < self.fault_rate else None

    def answer(self, method: str, params: Any) -> dict[str, Any]:
        """Answers a call as the next node in turn, which can lag behind the others."""
        history = self._history
        ledgers = history.ledgers
        lags = self.node_lags
        number = next(self._turns) % len(lags)
        latest = max(ledgers.latest - lags[number], ledgers.first)
        oldest = max(ledgers.first, latest - self.retention + 1)
        node = Node(
            history,
            oldest,
            latest,
            self.retention,
            self.functions,
            seed=None if self.node_seed is None else self.node_seed + number,
            sends_success_flag=self.version < 30,
            max_response_bytes=self.max_response_bytes,
            latency_secs=self.latency_secs,
        )
        result = node.call(method, params)
        if self.slow_above_ledgers and len(result.get("ledgers", ())) > self.slow_above_ledgers:
            raise RpcFault(*_OVER_TIME_BUDGET)
        return result


class _Request(msgspec.Struct):
    method: str
    id: Any = None
    params: Any = None


class _FaultOrder(msgspec.Struct):
    """The body of `POST /faults`, with which another process calls `fail_next`."""

    fault: str
    times: int = 1
    method: str | None = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        self._send(405, b"")

    def do_POST(self) -> None:
        rpc: DevRpc = self.server.rpc  # type: ignore[attr-defined]
        size = self.headers.get("content-length", "0")
        if not size.isdecimal() or int(size) > _MAX_BODY_BYTES:
            self.close_connection = True
            return self._send(413, b"")
        body = self.rfile.read(int(size))
        if self.headers.get_content_type() != "application/json":
            return self._send(415, b"")
        try:
            if self.path == "/faults":
                order = msgspec.json.decode(body, type=_FaultOrder)
                rpc.fail_next(order.fault, times=order.times, method=order.method)
                return self._send(200, b"{}")
            request = msgspec.json.decode(body, type=_Request)
        except (msgspec.MsgspecError, ValueError) as error:
            return self._reply(None, {"error": {"code": -32700, "message": str(error)}})
        return self._serve(rpc, request)

    def _serve(self, rpc: DevRpc, request: _Request) -> None:
        """Answers one request, or fails it in the way that its fault says."""
        fault = rpc.take_fault(request.method)
        self.close_connection = fault in ("cut_body", "hang_up")
        if fault in _HTTP_FAULTS:
            self._send(*_HTTP_FAULTS[fault], content_type="text/html")
        elif fault != "hang_up":
            try:
                if fault in _RPC_FAULTS:
                    raise RpcFault(*_RPC_FAULTS[fault])
                outcome = {"result": rpc.answer(request.method, request.params)}
            except RpcFault as error:
                outcome = {"error": {"code": error.code, "message": str(error)}}
            self._reply(request.id, outcome, cut=fault == "cut_body")

    def _reply(self, request_id: Any, outcome: dict[str, Any], *, cut: bool = False) -> None:
        self._send(200, msgspec.json.encode({"jsonrpc": "2.0", "id": request_id, **outcome}), cut=cut)

    def _send(self, status: int, body: bytes, *, content_type: str = "application/json", cut: bool = False) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Simulated", "true")
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
