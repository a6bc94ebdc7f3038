"""What the client raises. Where there is an underlying error, it is `__cause__`."""

from typing import Any

from lumen_etl.formats.feed import LedgerRange

_HOLE_PROBLEMS = {
    "unrequested": "are not indexed, since they are not asked for; the operator can `lumen-etl backfill` or "
    "`lumen-etl skip` them, or you can start at ledger {after}",
    "filling": "are not indexed yet; read again once their backfill has finished",
    "stale": "are not indexed at the table's current version; read again after `lumen-etl rebuild`",
}


class ClientError(Exception):
    """The base of the client's errors. `retryable` tells whether the same request may succeed later."""

    code = "client_error"
    retryable = False
    retry_after: float | None = None
    body: dict[str, Any] | None = None
    """The server's `{error, code}`."""


class ApiError(ClientError):
    """The server answered with an error status."""

    def __init__(self, status: int, body: dict[str, Any], retry_after: float | None = None) -> None:
        super().__init__(f"{body.get('error', 'the server failed')} (HTTP {status})")
        self.status, self.body, self.retry_after = status, body, retry_after
        self.code, self.retryable = str(body.get("code", "http_error")), status == 429 or status >= 500


class TransportError(ClientError):
    """The connection failed, or no complete answer came in time."""

    code, retryable = "transport", True


class UsageError(ClientError):
    """The program called the client with options that cannot work."""

    code = "usage"


class IntegrityError(ClientError):
    """A signature or a hash is missing or wrong."""

    code = "integrity"


class SinkError(ClientError):
    """The sink's database failed, or is not set up as the sink needs."""

    code = "sink"


class CancelledError(ClientError):
    """A walk was stopped before it had yielded every row."""

    code = "cancelled"


class HoleError(ClientError):
    """The reader reached ledgers that the server has not indexed, and would miss rows if it went on."""

    code = "hole"

    def __init__(self, from_ledger: int, to_ledger: int, problem: str = "are not indexed") -> None:
        super().__init__(f"ledgers {from_ledger} to {to_ledger} {problem}")
        self.from_ledger, self.to_ledger = from_ledger, to_ledger

    @classmethod
    def stopped_at(cls, hole: LedgerRange, reason: str | None) -> "HoleError":
        """Returns the error for a page's `hole`, with the advice that fits its `hole_reason`."""
        problem = _HOLE_PROBLEMS.get(reason or "", "are not indexed").format(after=hole.to_ledger + 1)
        return cls(hole.from_ledger, hole.to_ledger, problem)


class RewindError(ClientError):
    """Rows that the reader already has were rewritten, and it has no way to undo them."""

    code = "rewind"

    def __init__(self, ledger: int, depth: int, remedy: str) -> None:
        super().__init__(f"the rows from ledger {ledger} on are void; {remedy}")
        self.ledger, self.depth = ledger, depth
