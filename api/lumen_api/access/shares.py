"""Gives each caller a bounded *share* of a worker, so that its expensive requests delay only its own.

Each request holds a *ticket* on its caller's share. It works only while it has one of that caller's few *turns*, and
gives the turn up whenever it waits for something else: a commit, a lock, another server, or a client that reads slowly.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.wsgi import ClosingIterator

from lumen_api.http.errors import BadRequestError, RateLimitedError

TURNS = 4  # This many of one caller's requests may work at once.
MAX_QUEUE_SECS = 20
MAX_WORK_SECS = 15
MAX_UNSENT_BYTES = 16_000_000
REMOTE_CALLS = 8  # This many of one caller's requests may wait for another server at once.
# The time that a turn takes beyond FREE_SECS comes out of the caller's allowance, which refills steadily. A caller
# that has used it up gets only one turn at a time.
FREE_SECS, ALLOWANCE_SECS, REFILL_PER_SEC = 0.05, 2.0, 0.5
# Time is charged only when a turn ends, so a caller also gets fewer turns while one of them is running long.
LONG_TURN_SECS, TURNS_BESIDE_A_LONG_ONE = 0.1, 2

_SWEEP_SECS = 60
_BUFFERED_BYTES, _PIECE_BYTES = 512 * 1024, 64 * 1024
_RETRY = {"Retry-After": "1"}
_current: ContextVar["Ticket | None"] = ContextVar("ticket", default=None)


class _Share:
    """Counts what one caller is using. The lock of `Shares` guards it."""

    def __init__(self) -> None:
        self.requests = self.streams = self.turns = self.unsent_bytes = 0
        self.turns_began: list[float] = []
        self.queue: deque[threading.Lock] = deque()
        """A held lock for each waiting request, which is released to give it a turn. An event would be slower."""
        self.remote_calls: threading.Semaphore | None = None
        self.refilled_at = 0.0
        """When the allowance will be whole again."""

    def has_free_turn(self, now: float) -> bool:
        """Returns whether another of the caller's requests may start working now."""
        has_allowance = (self.refilled_at - now) * REFILL_PER_SEC < ALLOWANCE_SECS
        is_running_long = now - min(self.turns_began, default=now) > LONG_TURN_SECS
        max_turns = TURNS_BESIDE_A_LONG_ONE if is_running_long else TURNS
        if not has_allowance:
            max_turns = 1
        return self.turns < max_turns and self.unsent_bytes < MAX_UNSENT_BYTES

    def charge(self, seconds: float, now: float) -> None:
        """Takes `seconds` out of the allowance. The debt is capped, so that a caller recovers soon after a burst."""
        refilled_at = max(self.refilled_at, now) + seconds / REFILL_PER_SEC
        self.refilled_at = min(refilled_at, now + 2 * ALLOWANCE_SECS / REFILL_PER_SEC)

    def grant_turns(self, now: float) -> None:
        """Gives the free turns to the requests that have waited longest."""
        while self.queue and self.has_free_turn(now):
            self.turns += 1
            self.queue.popleft().release()

    def is_unused(self, now: float) -> bool:
        return not self.requests and not self.streams and self.refilled_at <= now


class Shares:
    """The shares of all the callers of one worker. `max_streams` bounds their streams and long polls together."""

    def __init__(self, max_streams: int) -> None:
        self.lock = threading.Lock()
        self.free_streams = max_streams
        self.by_caller: dict[str, _Share] = {}
        self._swept_at = time.monotonic()

    def admit(self, caller: str, max_requests: int) -> "Ticket":
        """Returns a ticket for a new request, or raises `RateLimitedError` if the caller has `max_requests` open."""
        with self.lock:
            if (now := time.monotonic()) - self._swept_at > _SWEEP_SECS:
                self._swept_at = now
                self.by_caller = {name: share for name, share in self.by_caller.items() if not share.is_unused(now)}
            if (share := self.by_caller.get(caller)) is None:
                share = self.by_caller[caller] = _Share()
            if share.requests >= max_requests:
                raise RateLimitedError(f"you have {max_requests} requests open already; wait for their replies", _RETRY)
            share.requests += 1
        return Ticket(self, caller, share)


class Ticket:
    """One request's claim on its caller's share."""

    def __init__(self, shares: Shares, caller: str, share: _Share) -> None:
        self._shares, self._caller, self._share = shares, caller, share
        self._turn_began: float | None = None
        self._is_stream = self._is_closed = False

    def take_turn(self) -> None:
        """Waits for a turn. If the request has one already, this checks that it has not had it for too long."""
        share, now = self._share, time.monotonic()
        if self._is_closed:
            return
        if self._turn_began is not None:
            if now - self._turn_began > MAX_WORK_SECS:
                raise BadRequestError(f"the request took over {MAX_WORK_SECS} s; ask for less at a time")
            return
        with self._shares.lock:
            if not share.queue and share.has_free_turn(now):
                share.turns += 1
                share.turns_began.append(now)
                self._turn_began = now
                return
            share.queue.append(granted := threading.Lock())
            granted.acquire()
        if not granted.acquire(timeout=MAX_QUEUE_SECS):
            with self._shares.lock:
                if granted.locked():
                    share.queue.remove(granted)
                    raise RateLimitedError("your earlier requests are still running, or their replies unread", _RETRY)
        with self._shares.lock:
            self._turn_began = time.monotonic()
            share.turns_began.append(self._turn_began)

    def end_turn(self) -> None:
        """Gives up the request's turn, if it has one, and charges the caller for the time that it took."""
        if self._turn_began is None:
            return
        share, now = self._share, time.monotonic()
        began, self._turn_began = self._turn_began, None
        with self._shares.lock:
            share.turns -= 1
            share.turns_began.remove(began)
            if (seconds := now - began - FREE_SECS) > 0:
                share.charge(seconds, now)
            share.grant_turns(now)

    def become_stream(self, max_streams: int) -> None:
        """Counts the request as a stream from now on, and ends its turn. Raises if too many streams are open.

        Streams and long polls have their own limit, because each holds a thread for a long time.
        """
        shares, share = self._shares, self._share
        with shares.lock:
            if not self._is_stream:
                if not shares.free_streams or share.streams >= max_streams:
                    raise RateLimitedError("too many streams and long polls are open", {"Retry-After": "5"})
                self._is_stream = True
                shares.free_streams -= 1
                share.streams += 1
                share.requests -= 1
        self.end_turn()

    @contextmanager
    def calling_out(self) -> Iterator[None]:
        """Ends the turn, and counts the block as one of the caller's requests to another server."""
        self.end_turn()
        with self._shares.lock:
            calls = self._share.remote_calls = self._share.remote_calls or threading.Semaphore(REMOTE_CALLS)
        if not calls.acquire(timeout=MAX_QUEUE_SECS):
            raise RateLimitedError("too many of your requests are waiting for another server", _RETRY)
        try:
            yield
        finally:
            calls.release()

    def send(self, body: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the reply in small pieces, and counts what is still unsent against the caller's share.

        The server takes a piece only as the client reads, so a caller that does not read its replies stops getting
        turns.
        """
        _current.set(self)
        for chunk in body:
            self._count_unsent(len(chunk))
            try:
                self.end_turn()
                for start in range(0, len(chunk), _PIECE_BYTES):
                    yield chunk[start : start + _PIECE_BYTES]
            finally:
                self._count_unsent(-len(chunk))
            del chunk  # A stream can wait long for its next chunk, and must not keep this one meanwhile.

    def _count_unsent(self, size: int) -> None:
        with self._shares.lock:
            self._share.unsent_bytes += size
            self._share.grant_turns(time.monotonic())

    def close(self) -> None:
        """Releases everything that the request holds. Calling it again does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        self.end_turn()
        shares, share = self._shares, self._share
        with shares.lock:
            if self._is_stream:
                shares.free_streams += 1
                share.streams -= 1
            else:
                share.requests -= 1
            if share.is_unused(time.monotonic()):
                del shares.by_caller[self._caller]


current_ticket: Callable[[], Ticket | None] = _current.get
"""Returns the ticket of the request that this thread serves. The dispatcher and the MCP server have none."""


def set_current_ticket(ticket: Ticket) -> Ticket:
    """Makes this the request's ticket, which is closed once the reply has been sent."""
    _current.set(ticket)
    return ticket


@contextmanager
def temporary_ticket(ticket: Ticket) -> Iterator[None]:
    """Makes this the current ticket while the block runs, and then closes it."""
    earlier = _current.set(ticket)
    try:
        yield
    finally:
        _current.reset(earlier)
        ticket.close()


def end_turn() -> None:
    """Gives up the current request's turn. Call it before waiting; the next query takes a new turn."""
    if ticket := current_ticket():
        ticket.end_turn()


def closing_tickets(app: WSGIApplication) -> WSGIApplication:
    """Wraps `app` in middleware that closes each request's ticket once its reply has been sent."""

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        _current.set(None)
        try:
            body = app(environ, start_response)
        except BaseException:
            if ticket := current_ticket():
                ticket.close()
            raise
        if (ticket := current_ticket()) is None:
            return body
        if isinstance(body, list) and sum(map(len, body)) <= _BUFFERED_BYTES:
            ticket.close()
            return body
        return ClosingIterator(ticket.send(body), [ticket.close, getattr(body, "close", lambda: None)])

    return serve
