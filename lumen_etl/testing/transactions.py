"""Puts *actions* together into a simulated transaction. An action is an effect, a call or a classic operation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stellar_sdk import scval as sdk
from stellar_sdk import xdr

from lumen_etl.chain.networks import SIMULATED_PASSPHRASE, Network
from lumen_etl.testing.accounts import muxed_xdr
from lumen_etl.testing.actions import INSTANCE_KEY, Effect, account, diagnostic, event, evict, key_of
from lumen_etl.testing.calls import OUT_OF_BUDGET, Call, callees_of, diagnostics_of, invocation_of
from lumen_etl.testing.classic import ClassicOperation, Memo, unmuxed
from lumen_etl.testing.envelopes import Request, memo_xdr

Action = Effect | Call | ClassicOperation
SIMULATED = Network(SIMULATED_PASSPHRASE)
DEFAULT_SOURCE = account("source")

_BASE_FEE = 100
_METRICS = xdr.DiagnosticEvent(False, diagnostic(None, ["core_metrics", "cpu_insn"], sdk.to_uint64(0)))
_EMPTY_UPLOAD = xdr.InvokeHostFunctionOp(
    xdr.HostFunction(xdr.HostFunctionType.HOST_FUNCTION_TYPE_UPLOAD_CONTRACT_WASM, wasm=b""), []
)


@dataclass(frozen=True)
class Transaction:
    """A transaction for `Chain.close`. Make one with `transaction`, or from the meta of a real one.

    One that is made from meta, or has a `hash` of its own, gets no envelope.
    """

    meta: xdr.TransactionMeta
    failed: bool = False
    hash: bytes | None = None
    request: Request | None = None


def transaction(
    *actions: Action,
    fee: int | xdr.ContractEvent | None = None,
    failed: bool = False,
    source: str | None = None,
    memo: Memo = None,
    fee_account: str | None = None,
    network: Network = SIMULATED,
) -> Transaction:
    """Returns a transaction of some classic operations, or else of one Soroban operation with at most one call.

    The effects belong to the last operation. A transaction that has `failed`, or whose call fails, keeps only its fee.

    An int `fee` is charged to the `fee_account` (through a fee bump) or else to the source, with its event, and the
    accounts' balances then follow the events of assets' contracts. Classic operations pay 100 each by default. Other
    transactions pay nothing and move no balance by default, and an event given as `fee` is only emitted.
    """
    classic = [action for action in actions if isinstance(action, ClassicOperation)]
    calls = [action for action in actions if isinstance(action, Call)]
    changes = [action for action in actions if isinstance(action, xdr.LedgerEntryChange)]
    events = [action for action in actions if isinstance(action, xdr.ContractEvent)]
    if len(calls) + bool(classic) > 1:
        raise ValueError("a transaction holds one call, or classic operations; give inner calls in `calls`")
    call = calls[0] if calls else None
    if call and failed and not call.error:
        call = replace(call, error=OUT_OF_BUDGET, message="operation instructions exceeds amount specified")
    failed = failed or bool(call and call.error)
    source = source or (classic[0].source if classic else DEFAULT_SOURCE)

    charged = fee if isinstance(fee, int) else _BASE_FEE * len(classic)
    fee_event = fee if isinstance(fee, xdr.ContractEvent) else None
    if charged and not fee_event:
        fee_event = event(network.asset_contract("native"), ["fee", unmuxed(fee_account or source)], charged)
    stage = xdr.TransactionEventStage.TRANSACTION_EVENT_STAGE_BEFORE_ALL_TXS
    fees = [xdr.TransactionEvent(stage, fee_event)] if fee_event else []

    nothing = xdr.LedgerEntryChanges([])
    meta = xdr.TransactionMetaV4(xdr.ExtensionPoint(0), nothing, [], nothing, None, fees, [])
    if not failed:
        *earlier, last = [operation.events(network, memo) for operation in classic] or [[]]
        meta.operations = [xdr.OperationMetaV2(xdr.ExtensionPoint(0), nothing, emitted) for emitted in earlier]
        meta.operations.append(
            xdr.OperationMetaV2(xdr.ExtensionPoint(0), xdr.LedgerEntryChanges(changes), last + events)
        )
    if classic:
        operations = [
            xdr.Operation(None if one.source == source else muxed_xdr(one.source), one.body) for one in classic
        ]
        results, footprint = [one.failure if failed else one.success for one in classic], None
    else:
        # An operation that calls no contract, such as an upload, stands for whatever caused the effects.
        invocation = invocation_of(call, unmuxed(source)) if call else _EMPTY_UPLOAD
        body = xdr.OperationBody(xdr.OperationType.INVOKE_HOST_FUNCTION, invoke_host_function_op=invocation)
        operations, results = [xdr.Operation(None, body)], [_invocation_result(call, failed)]
        footprint = _footprint(call, changes)
        meta.diagnostic_events = [*(diagnostics_of(call) if call else ()), _METRICS]
        if call and not failed:
            meta.soroban_meta = xdr.SorobanTransactionMetaV2(xdr.SorobanTransactionMetaExt(0), call.result)
    request = Request(source, charged, fee_account, memo_xdr(memo), operations, results, footprint)
    return Transaction(xdr.TransactionMeta(4, v4=meta), failed, request=request)


def _invocation_result(call: Call | None, failed: bool) -> xdr.OperationResultTr:
    codes = xdr.InvokeHostFunctionResultCode
    result = xdr.InvokeHostFunctionResult(codes.INVOKE_HOST_FUNCTION_SUCCESS, xdr.Hash(bytes(32)))
    if call and call.error == OUT_OF_BUDGET:
        result = xdr.InvokeHostFunctionResult(codes.INVOKE_HOST_FUNCTION_RESOURCE_LIMIT_EXCEEDED)
    elif failed:
        result = xdr.InvokeHostFunctionResult(codes.INVOKE_HOST_FUNCTION_TRAPPED)
    return xdr.OperationResultTr(xdr.OperationType.INVOKE_HOST_FUNCTION, invoke_host_function_result=result)


def _footprint(call: Call | None, changes: Sequence[xdr.LedgerEntryChange]) -> xdr.LedgerFootprint:
    """Returns a footprint that reads the instance of each contract called, and writes each entry changed."""
    read = [evict(callee, INSTANCE_KEY) for callee in dict.fromkeys(callees_of(call))] if call else []
    written = {key.to_xdr_bytes(): key for change in changes if (key := key_of(change))}
    # The keys are sorted, so that the transaction's hash does not depend on the order of its changes.
    return xdr.LedgerFootprint(read, [written[encoded] for encoded in sorted(written)])
