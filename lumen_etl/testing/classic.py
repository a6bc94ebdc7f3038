"""Builds simulated classic operations, which are payments and trades, with their results and events."""

from dataclasses import dataclass
from typing import NamedTuple

from stellar_sdk import MuxedAccount, StrKey, xdr
from stellar_sdk import scval as sdk

from lumen_etl.chain.networks import Network
from lumen_etl.testing.accounts import account_xdr, asset_xdr, muxed_xdr
from lumen_etl.testing.actions import event

Memo = str | int | bytes | None


class Movement(NamedTuple):
    sender: str
    recipient: str
    amount: int
    asset: str


@dataclass(frozen=True)
class ClassicOperation:
    """An operation by `source`, with the result it has if it succeeds and if it fails, and what a success moves."""

    source: str
    body: xdr.OperationBody
    success: xdr.OperationResultTr
    failure: xdr.OperationResultTr
    movements: list[Movement]

    def events(self, network: Network, memo: Memo) -> list[xdr.ContractEvent]:
        """Returns the events of a success. Those of a payment repeat the transaction's memo, as CAP-67 has it."""
        return [_event_of(movement, network, memo if self.body.payment_op else None) for movement in self.movements]


def unmuxed(address: str) -> str:
    """Returns the account behind a muxed address, and any other address as it is."""
    return MuxedAccount.from_account(address).account_id if address.startswith("M") else address


def _event_of(movement: Movement, network: Network, memo: Memo) -> xdr.ContractEvent:
    """Returns a transfer, or a mint or a burn if one side is the asset's issuer."""
    sender, recipient, asset = unmuxed(movement.sender), unmuxed(movement.recipient), movement.asset
    if movement.recipient != recipient:
        memo = MuxedAccount.from_account(movement.recipient).account_muxed_id
    topics = ["transfer", sender, recipient]
    if sender != recipient and asset.endswith(sender):
        topics = ["mint", recipient]
    elif sender != recipient and asset.endswith(recipient):
        topics, memo = ["burn", sender], None
    muxed_id = sdk.to_uint64(memo) if isinstance(memo, int) else sdk.to_string(memo) if isinstance(memo, str) else memo
    value = movement.amount if muxed_id is None else {"amount": movement.amount, "to_muxed_id": muxed_id}
    return event(network.asset_contract(asset), [*topics, sdk.to_string(asset)], value)


def payment(sender: str, recipient: str, amount: int, asset: str = "native") -> ClassicOperation:
    """Returns a classic payment. `asset` is `native` or `CODE:ISSUER`."""
    kind, codes = xdr.OperationType.PAYMENT, xdr.PaymentResultCode
    return ClassicOperation(
        sender,
        xdr.OperationBody(kind, payment_op=xdr.PaymentOp(muxed_xdr(recipient), asset_xdr(asset), xdr.Int64(amount))),
        xdr.OperationResultTr(kind, payment_result=xdr.PaymentResult(codes.PAYMENT_SUCCESS)),
        xdr.OperationResultTr(kind, payment_result=xdr.PaymentResult(codes.PAYMENT_UNDERFUNDED)),
        [Movement(sender, recipient, amount, asset)],
    )


def trade(
    taker: str, maker: str, sell_asset: str, sell_amount: int, buy_asset: str, buy_amount: int, *, offer_id: int = 1
) -> ClassicOperation:
    """Returns a path payment in which `taker` sells one asset for another.

    `maker` is the account whose offer it fills, or a classic pool's address, which `pool` makes.
    """
    sold, bought = (asset_xdr(sell_asset), xdr.Int64(sell_amount)), (asset_xdr(buy_asset), xdr.Int64(buy_amount))
    # A result tells a fill from the maker's side, so what the taker bought comes first.
    if maker.startswith("L"):
        from_pool = xdr.ClaimLiquidityAtom(xdr.PoolID(xdr.Hash(StrKey.decode_liquidity_pool(maker))), *bought, *sold)
        fill = xdr.ClaimAtom(xdr.ClaimAtomType.CLAIM_ATOM_TYPE_LIQUIDITY_POOL, liquidity_pool=from_pool)
    else:
        from_offer = xdr.ClaimOfferAtom(account_xdr(maker), xdr.Int64(offer_id), *bought, *sold)
        fill = xdr.ClaimAtom(xdr.ClaimAtomType.CLAIM_ATOM_TYPE_ORDER_BOOK, order_book=from_offer)
    kind, codes = xdr.OperationType.PATH_PAYMENT_STRICT_SEND, xdr.PathPaymentStrictSendResultCode
    filled = xdr.PathPaymentStrictSendResultSuccess(
        [fill], xdr.SimplePaymentResult(account_xdr(unmuxed(taker)), *bought)
    )
    success = xdr.PathPaymentStrictSendResult(codes.PATH_PAYMENT_STRICT_SEND_SUCCESS, filled)
    failure = xdr.PathPaymentStrictSendResult(codes.PATH_PAYMENT_STRICT_SEND_UNDER_DESTMIN)
    request = xdr.PathPaymentStrictSendOp(*sold, muxed_xdr(taker), *bought, [])
    return ClassicOperation(
        taker,
        xdr.OperationBody(kind, path_payment_strict_send_op=request),
        xdr.OperationResultTr(kind, path_payment_strict_send_result=success),
        xdr.OperationResultTr(kind, path_payment_strict_send_result=failure),
        [Movement(taker, maker, sell_amount, sell_asset), Movement(maker, unmuxed(taker), buy_amount, buy_asset)],
    )
