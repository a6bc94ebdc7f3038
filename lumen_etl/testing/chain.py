"""Builds a chain of real LedgerCloseMeta XDR, with stellar-sdk's own classes."""

import copy
import hashlib
from typing import Protocol

from stellar_sdk import xdr

from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import FIRST_LEDGER
from lumen_etl.testing.accounts import Accounts
from lumen_etl.testing.bucket_list import LedgerState
from lumen_etl.testing.envelopes import outcome_of, seal, transaction_set
from lumen_etl.testing.transactions import SIMULATED, Action, Transaction, transaction

_NO_HASH = xdr.Hash(bytes(32))
_FIRST_PROTOCOL_WITH_MILLISECONDS = 30
_NO_SIGNATURE = xdr.LedgerCloseValueSignature(
    xdr.NodeID(xdr.PublicKey(xdr.PublicKeyType.PUBLIC_KEY_TYPE_ED25519, xdr.Uint256(bytes(32)))),
    xdr.Signature(bytes(64)),
)


class Ledgers(Protocol):
    """Consecutive ledgers, from `first` to `latest`."""

    network: Network
    first: int

    @property
    def latest(self) -> int: ...

    def meta(self, sequence: int) -> bytes: ...


class Chain:
    """A simulated chain that grows by one ledger at each `close`.

    With `diagnostics` off, its ledgers are those of a node that records no diagnostic events. With `archive` on, it
    keeps its state in bucket lists, whose hash goes in each header, so that `write_archive` can write it.
    """

    def __init__(
        self,
        first: int = FIRST_LEDGER,
        *,
        network: Network = SIMULATED,
        genesis_time: int = 1_800_000_000,
        interval: float = 5,
        protocol: int = 30,
        diagnostics: bool = True,
        archive: bool = False,
    ) -> None:
        self.network, self.first = network, first
        self.protocol, self.diagnostics = protocol, diagnostics
        self._accounts = Accounts(network)
        self.state = LedgerState() if archive else None
        self._genesis_time, self._interval = genesis_time, interval
        self._hash = hashlib.sha256(network.id).digest()
        self._ledgers: list[bytes] = []

    @property
    def latest(self) -> int:
        return self.first + len(self._ledgers) - 1

    def meta(self, sequence: int) -> bytes:
        return self._ledgers[sequence - self.first]

    def close(self, *items: Transaction | Action | xdr.LedgerKey) -> int:
        """Closes the next ledger and returns its sequence. A bare action is a transaction of its own."""
        sequence = self.latest + 1
        evicted = [item for item in items if isinstance(item, xdr.LedgerKey)]
        transactions = [
            item if isinstance(item, Transaction) else transaction(item, network=self.network)
            for item in items
            if not isinstance(item, xdr.LedgerKey)
        ]
        # As on a real network, every fee is charged before the first transaction is applied.
        fees = [self._accounts.charge_fee(tx.meta) if tx.request and tx.request.fee else [] for tx in transactions]
        applied, envelopes = [], {}
        for position, tx in enumerate(transactions):
            seed = hashlib.sha256(self._hash + position.to_bytes(4)).digest()
            if tx.request and not tx.hash:
                envelope, result = seal(tx.request, tx.failed, self.network, int.from_bytes(seed[:7]))
                envelopes[result.transaction_hash.hash] = envelope
            else:
                outcome = xdr.TransactionResult(xdr.Int64(100), outcome_of(tx.failed, []), xdr.TransactionResultExt(0))
                result = xdr.TransactionResultPair(xdr.Hash(tx.hash or seed), outcome)
            charged, refunded = xdr.LedgerEntryChanges(fees[position]), xdr.LedgerEntryChanges([])
            applied.append(
                xdr.TransactionResultMetaV1(xdr.ExtensionPoint(0), result, charged, self._apply(tx), refunded)
            )
        header, tx_set = self._header(sequence), transaction_set(self._hash, envelopes)
        if self.state:
            header.bucket_list_hash = xdr.Hash(self.state.apply(sequence, self.protocol, applied, evicted))
        self._hash = hashlib.sha256(header.to_xdr_bytes()).digest()
        entry = xdr.LedgerHeaderHistoryEntry(xdr.Hash(self._hash), header, xdr.LedgerHeaderHistoryEntryExt(0))
        meta = xdr.LedgerCloseMetaV2(xdr.LedgerCloseMetaExt(0), entry, tx_set, applied, [], [], xdr.Uint64(0), evicted)
        self._ledgers.append(xdr.LedgerCloseMeta(2, v2=meta).to_xdr_bytes())
        return sequence

    def close_empty(self, count: int) -> int:
        for _ in range(count):
            self.close()
        return self.latest

    def _apply(self, tx: Transaction) -> xdr.TransactionMeta:
        """Returns a transaction's meta as this chain's node records it, with the accounts' balances filled in."""
        if not (tx.request and tx.meta.v4):
            return tx.meta
        meta = copy.copy(tx.meta.v4)
        meta.operations = [self._accounts.apply(one, follows_events=tx.request.fee > 0) for one in meta.operations]
        if not self.diagnostics:
            meta.diagnostic_events = []
        return xdr.TransactionMeta(4, v4=meta)

    def _consensus_value(self, sequence: int) -> xdr.StellarValue:
        """Returns the header's consensus value, which holds the close time in the form of the chain's protocol."""
        milliseconds = 1000 * self._genesis_time + round(1000 * (sequence - 1) * self._interval)
        ext = xdr.StellarValueExt(xdr.StellarValueType.STELLAR_VALUE_BASIC)
        if self.protocol >= _FIRST_PROTOCOL_WITH_MILLISECONDS:
            signed = xdr.StellarValueSignedMsValue(xdr.TimePointMs(xdr.Uint64(milliseconds)), _NO_SIGNATURE)
            ext = xdr.StellarValueExt(xdr.StellarValueType.STELLAR_VALUE_SIGNED_MS, signed_ms_value=signed)
        return xdr.StellarValue(_NO_HASH, xdr.TimePoint(xdr.Uint64(milliseconds // 1000)), [], ext)

    def _header(self, sequence: int) -> xdr.LedgerHeader:
        return xdr.LedgerHeader(
            ledger_version=xdr.Uint32(self.protocol),
            previous_ledger_hash=xdr.Hash(self._hash),
            scp_value=self._consensus_value(sequence),
            tx_set_result_hash=_NO_HASH,
            bucket_list_hash=_NO_HASH,
            ledger_seq=xdr.Uint32(sequence),
            total_coins=xdr.Int64(0),
            fee_pool=xdr.Int64(0),
            inflation_seq=xdr.Uint32(0),
            id_pool=xdr.Uint64(0),
            base_fee=xdr.Uint32(100),
            base_reserve=xdr.Uint32(5_000_000),
            max_tx_set_size=xdr.Uint32(1000),
            skip_list=[_NO_HASH] * 4,
            ext=xdr.LedgerHeaderExt(0),
        )
