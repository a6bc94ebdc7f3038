"""Builds a simulated transaction's *envelope*, which is what its sender submits, and its hash and result."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from stellar_sdk import xdr

from lumen_etl.chain.networks import Network
from lumen_etl.testing.accounts import muxed_xdr
from lumen_etl.testing.classic import Memo

_CODES = xdr.TransactionResultCode
_NO_SIGNATURES = bytes(4)


@dataclass(frozen=True)
class Request:
    """What goes into a transaction's envelope, and its operations' results."""

    source: str
    fee: int
    fee_account: str | None
    """The account that pays through a fee bump. None means that the source pays."""
    memo: xdr.Memo
    operations: list[xdr.Operation]
    results: list[xdr.OperationResultTr]
    footprint: xdr.LedgerFootprint | None
    """The entries that a Soroban transaction may touch. A classic transaction has none."""


@dataclass(frozen=True)
class _Encoded:
    """Takes the place of one of stellar-sdk's objects, so that XDR encoded for a hash is not encoded again."""

    data: bytes

    def pack(self, packer: Any) -> None:
        packer.pack_fopaque(len(self.data), self.data)


def memo_xdr(memo: Memo) -> xdr.Memo:
    match memo:
        case None:
            return xdr.Memo(xdr.MemoType.MEMO_NONE)
        case int():
            return xdr.Memo(xdr.MemoType.MEMO_ID, id=xdr.Uint64(memo))
        case str() if len(memo.encode()) <= 28:
            return xdr.Memo(xdr.MemoType.MEMO_TEXT, text=memo.encode())
        case bytes() if len(memo) == 32:
            return xdr.Memo(xdr.MemoType.MEMO_HASH, hash=xdr.Hash(memo))
    raise ValueError("a memo is a text of up to 28 bytes, an int, or a hash of 32 bytes")


def outcome_of(failed: bool, results: list[xdr.OperationResult]) -> xdr.TransactionResultResult:
    return xdr.TransactionResultResult(_CODES.txFAILED if failed else _CODES.txSUCCESS, results=results)


def _unsigned(network: Network, kind: xdr.EnvelopeType, body: bytes) -> tuple[bytes, xdr.Hash]:
    """Returns the XDR of an envelope with no signatures, and its transaction's hash."""
    tagged = kind.value.to_bytes(4) + body
    return tagged + _NO_SIGNATURES, xdr.Hash(hashlib.sha256(network.id + tagged).digest())


def seal(request: Request, failed: bool, network: Network, sequence: int) -> tuple[bytes, xdr.TransactionResultPair]:
    """Returns the XDR of a request's envelope, with this sequence number, and its hash and result."""
    ext, fee, zero = xdr.TransactionExt(0), xdr.Int64(request.fee), xdr.Uint32(0)
    if request.footprint:
        resources = xdr.SorobanResources(request.footprint, zero, zero, zero)
        ext = xdr.TransactionExt(1, xdr.SorobanTransactionData(xdr.SorobanTransactionDataExt(0), resources, fee))
    body = xdr.Transaction(
        muxed_xdr(request.source),
        zero if request.fee_account else xdr.Uint32(request.fee),
        xdr.SequenceNumber(xdr.Int64(sequence)),
        xdr.Preconditions(xdr.PreconditionType.PRECOND_NONE),
        request.memo,
        request.operations,
        ext,
    )
    envelope, tx_hash = _unsigned(network, xdr.EnvelopeType.ENVELOPE_TYPE_TX, body.to_xdr_bytes())
    results = [xdr.OperationResult(xdr.OperationResultCode.opINNER, result) for result in request.results]
    outcome = outcome_of(failed, results)
    if request.fee_account:
        inner_outcome = xdr.InnerTransactionResultResult(outcome.code, results)
        inner_result = xdr.InnerTransactionResult(xdr.Int64(0), inner_outcome, xdr.InnerTransactionResultExt(0))
        code = _CODES.txFEE_BUMP_INNER_FAILED if failed else _CODES.txFEE_BUMP_INNER_SUCCESS
        outcome = xdr.TransactionResultResult(code, xdr.InnerTransactionResultPair(tx_hash, inner_result))
        inner = cast("xdr.FeeBumpTransactionInnerTx", _Encoded(envelope))
        bump = xdr.FeeBumpTransaction(muxed_xdr(request.fee_account), fee, inner, xdr.FeeBumpTransactionExt(0))
        envelope, tx_hash = _unsigned(network, xdr.EnvelopeType.ENVELOPE_TYPE_TX_FEE_BUMP, bump.to_xdr_bytes())
    result = xdr.TransactionResult(fee, outcome, xdr.TransactionResultExt(0))
    return envelope, xdr.TransactionResultPair(tx_hash, result)


def transaction_set(previous_hash: bytes, envelopes: Mapping[bytes, bytes]) -> xdr.GeneralizedTransactionSet:
    """Returns the set of these envelopes, which are given by hash. Like a real one, it is not in the order applied."""
    ordered = [cast("xdr.TransactionEnvelope", _Encoded(envelopes[tx_hash])) for tx_hash in sorted(envelopes)]
    kind = xdr.TxSetComponentType.TXSET_COMP_TXS_MAYBE_DISCOUNTED_FEE
    component = xdr.TxSetComponent(kind, xdr.TxSetComponentTxsMaybeDiscountedFee(None, ordered))
    phases = [xdr.TransactionPhase(0, [component])] if ordered else []
    return xdr.GeneralizedTransactionSet(1, xdr.TransactionSetV1(xdr.Hash(previous_hash), phases))
