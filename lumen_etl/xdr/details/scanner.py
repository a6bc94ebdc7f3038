"""Runs the detail kernels over a ledger that the walker has just walked."""

from dataclasses import dataclass

import numpy as np

from lumen_etl.chain.headers import Header
from lumen_etl.chain.networks import Network
from lumen_etl.errors import XdrError
from lumen_etl.native.jit import Buffer, Ints
from lumen_etl.native.slices import address_of, scratch
from lumen_etl.xdr.details import outline, rows
from lumen_etl.xdr.details.assets import ASSET_MARKS, AssetTable
from lumen_etl.xdr.details.balances import BALANCE_MARKS, write_balances
from lumen_etl.xdr.details.calls import FRAME_WIDTH
from lumen_etl.xdr.details.envelopes import EnvelopeMatcher
from lumen_etl.xdr.details.lifetimes import LIFETIME_MARKS, LifetimeChange, lifetime_changes
from lumen_etl.xdr.details.selection import MarkSelector
from lumen_etl.xdr.details.transactions import write_transactions

_OF_TRANSACTIONS = frozenset({"transactions", "calls", "trades"})
EVERY_DETAIL = _OF_TRANSACTIONS | {"ledgers", "account_changes", "lifetime_changes"}
"""The names of the frames that the details give."""


@dataclass(frozen=True, slots=True)
class Details:
    """One ledger's transactions, calls, trades and balances, laid out as `rows` describes, and its lifetimes."""

    rows: Ints
    payload: Buffer
    lifetimes: list[LifetimeChange]
    transaction_count: int
    """The number of transactions in the ledger, wanted or not."""
    has_diagnostics: bool
    """False if the ledger shows that its node recorded no diagnostic events, which inner calls and errors come from."""
    touches: Ints
    """A row for each contract that each transaction called or touched, which may repeat: the transaction's index from
    0, and the contract's hash as four words. It is empty under a contract filter."""
    frames: frozenset[str] = EVERY_DETAIL
    """The names of the frames that were read. What the others need may be missing here."""


class DetailScanner:
    """Reads the details that concern some contracts. `wanted` holds them as `records.is_wanted` takes them."""

    def __init__(self, network: Network, wanted: Ints, frames: frozenset[str] = EVERY_DETAIL) -> None:
        """It spares itself the work that none of the named `frames` needs."""
        self._wanted, self._names = wanted, frames
        self._assets, self._matcher = AssetTable(network), EnvelopeMatcher(network)
        native = np.frombuffer(network.asset_contract_hash(bytes(4)), ">i8").tolist()
        wants_native = not len(wanted) or native in wanted.reshape(-1, 4).tolist()
        outlined = outline.OUTLINE_MARKS + (outline.NATIVE_MARKS if wants_native else ())
        self._selector = MarkSelector(ASSET_MARKS, outlined, LIFETIME_MARKS)
        self._balance_selector = MarkSelector(BALANCE_MARKS)
        self._totals = scratch(outline.TOTALS)
        self._allocate(0)

    def _allocate(self, size: int) -> None:
        """Makes the buffers for ledgers of up to `size` bytes. Pages that are never touched cost nothing."""
        self._size = size
        most = size // 20 + 1  # No envelope, result, diagnostic event or trade is smaller than this.
        self._envelopes, self._transactions = scratch(most * outline.WIDTH), scratch(most * outline.WIDTH)
        self._frames, self._rows = scratch(most * FRAME_WIDTH), scratch(most * rows.WIDTH)
        touches = scratch(most * outline.TOUCH_WIDTH)
        self._touches = touches, address_of(touches)
        self._payload: Buffer = np.empty(4 * size, np.uint8)
        self._payload_start = address_of(self._payload)

    def scan(self, data: Buffer, marks: Ints, header: Header) -> Details:
        """Returns the details of the ledger that lies in `data` and left these marks."""
        if self._size < len(data):
            self._allocate(len(data))
        base, start, wanted = address_of(data), self._payload_start, self._wanted
        cursor = np.array([0, start, start, start + len(self._payload), 0], np.int64)
        out = self._rows, cursor

        asset_marks, outline_marks, lifetime_marks = self._selector.select(marks)
        assets = self._assets.look_up(marks, asset_marks)
        outlines = self._envelopes, self._transactions
        native = self._assets.native
        outline.outline_ledger(marks, outline_marks, wanted, assets, native, outlines, self._touches, self._totals)
        *totals, touch_count = self._totals.tolist()
        envelope_count, transaction_count, has_wanted_row, has_wanted_balance, lacks_diagnostics = totals
        touches = self._touches[0][: touch_count * outline.TOUCH_WIDTH].reshape(-1, outline.TOUCH_WIDTH)
        if has_wanted_row and self._names & _OF_TRANSACTIONS:
            envelopes = self._envelopes[: envelope_count * outline.WIDTH]
            transactions = self._transactions[: transaction_count * outline.WIDTH]
            envelope_rows = self._matcher.match(data.data, base, marks, envelopes, transactions)
            write_transactions(out, marks, wanted, assets, outlines, envelope_rows, self._frames, header.protocol or 0)
            touches = _by_transaction(touches, envelope_rows, envelope_count)
        if has_wanted_balance and "account_changes" in self._names:
            balance_marks, _, _ = self._balance_selector.select(marks)
            write_balances(out, marks, balance_marks, wanted, assets, native)
        if cursor[rows.OVERFLOWED]:
            raise XdrError(f"the calls of ledger {header.sequence} repeat more data than any real ledger's can")
        return Details(
            self._rows[: cursor[rows.COUNT] * rows.WIDTH].reshape(-1, rows.WIDTH).copy(),
            self._payload[: cursor[rows.NEXT] - start].copy(),
            lifetime_changes(data.data, base, marks, lifetime_marks, wanted)
            if "lifetime_changes" in self._names
            else [],
            transaction_count,
            not lacks_diagnostics,
            touches,
            self._names,
        )


def _by_transaction(touches: Ints, envelope_rows: Ints, envelope_count: int) -> Ints:
    """Returns a copy of the touches, in which those of an envelope name its transaction instead.

    `envelope_rows` has the index of each transaction's envelope, or a negative number if it has none.
    """
    touches, transaction_of = touches.copy(), np.full(envelope_count, -1)
    if len(touches):
        (matched,) = (envelope_rows >= 0).nonzero()
        transaction_of[envelope_rows[matched]] = matched
        indexes = touches[:, 0]
        indexes[indexes < 0] = transaction_of[~indexes[indexes < 0]]
    return touches
