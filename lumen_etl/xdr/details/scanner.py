"""Runs the detail kernels over a ledger that the walker has just walked."""

from dataclasses import dataclass

import numpy as np

from lumen_etl.chain.headers import Header
from lumen_etl.chain.networks import Network
from lumen_etl.errors import XdrError
from lumen_etl.native.jit import Buffer, Ints
from lumen_etl.native.slices import address_of, scratch
from lumen_etl.xdr.details import outline, rows
from lumen_etl.xdr.details.assets import AssetTable
from lumen_etl.xdr.details.balances import write_balances
from lumen_etl.xdr.details.calls import FRAME_WIDTH
from lumen_etl.xdr.details.envelopes import EnvelopeMatcher
from lumen_etl.xdr.details.lifetimes import LifetimeChange, lifetime_changes
from lumen_etl.xdr.details.transactions import write_transactions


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


class DetailScanner:
    """Reads the details that concern some contracts. `wanted` holds them as `records.is_wanted` takes them."""

    def __init__(self, network: Network, wanted: Ints) -> None:
        self._wanted = wanted
        self._assets, self._matcher = AssetTable(network), EnvelopeMatcher(network)
        self._totals = scratch(outline.TOTALS)
        self._allocate(0)

    def _allocate(self, size: int) -> None:
        """Makes the buffers for ledgers of up to `size` bytes. Pages that are never touched cost nothing."""
        self._size = size
        most = size // 20 + 1  # No envelope, result, diagnostic event or trade is smaller than this.
        self._envelopes, self._transactions = scratch(most * outline.WIDTH), scratch(most * outline.WIDTH)
        self._frames, self._rows = scratch(most * FRAME_WIDTH), scratch(most * rows.WIDTH)
        self._payload: Buffer = np.empty(4 * size, np.uint8)

    def scan(self, data: Buffer, marks: Ints, header: Header) -> Details:
        """Returns the details of the ledger that lies in `data` and left these marks."""
        if self._size < len(data):
            self._allocate(len(data))
        base, start, wanted = address_of(data), address_of(self._payload), self._wanted
        cursor = np.array([0, start, start, start + len(self._payload), 0], np.int64)
        out = self._rows, cursor

        assets = self._assets.look_up(marks)
        native, outlines = self._assets.native, (self._envelopes, self._transactions)
        outline.outline_ledger(marks, wanted, assets, native, *outlines, self._totals)
        envelope_count, transaction_count, balance_marks, lacks_diagnostics = self._totals.tolist()
        envelopes = self._envelopes[: envelope_count * outline.WIDTH].reshape(-1, outline.WIDTH)
        transactions = self._transactions[: transaction_count * outline.WIDTH].reshape(-1, outline.WIDTH)
        if envelopes[:, outline.WANTED].any() or transactions[:, outline.WANTED].any():
            envelope_rows = self._matcher.match(data.data, base, marks, envelopes, transactions)
            write_transactions(out, marks, wanted, assets, outlines, envelope_rows, self._frames, header.protocol or 0)
        if balance_marks:
            write_balances(out, marks, wanted, assets, native, balance_marks)
        if cursor[rows.OVERFLOWED]:
            raise XdrError(f"the calls of ledger {header.sequence} repeat more data than any real ledger's can")
        return Details(
            self._rows[: cursor[rows.COUNT] * rows.WIDTH].reshape(-1, rows.WIDTH).copy(),
            self._payload[: cursor[rows.NEXT] - start].copy(),
            lifetime_changes(data.data, base, marks, wanted),
            transaction_count,
            not lacks_diagnostics,
        )
