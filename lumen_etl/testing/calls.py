"""Builds a simulated contract call: its operation, and the diagnostic events in which the host reports it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stellar_sdk import StrKey, xdr
from stellar_sdk import scval as sdk

from lumen_etl.testing.actions import diagnostic, sc_address, scval

OUT_OF_BUDGET = xdr.SCError(xdr.SCErrorType.SCE_BUDGET, code=xdr.SCErrorCode.SCEC_EXCEEDED_LIMIT)


@dataclass(frozen=True)
class Call:
    """One invocation of a contract's function, with the calls that it makes. Make one with `call`."""

    contract: str
    function: str
    args: list[xdr.SCVal]
    result: xdr.SCVal
    signers: Sequence[str]
    calls: Sequence["Call"]
    error: xdr.SCError | None
    message: str


def call(
    callee: str,
    function: str,
    *args: Any,
    result: Any = None,
    signers: Sequence[str] = (),
    calls: Sequence[Call] = (),
    error: int | xdr.SCError | None = None,
    message: str = "failing with contract error",
) -> Call:
    """Returns a call of a contract's function. `scval` converts the arguments and the result.

    `signers` authorize an outermost call. `calls` are those that the function makes. With `error`, a code of the
    contract's error enum, it fails after them. Its caller catches the failure, unless this is the caller's last
    call and it has the same `error`.
    """
    if isinstance(error, int):
        error = xdr.SCError(xdr.SCErrorType.SCE_CONTRACT, contract_code=xdr.Uint32(error))
    return Call(callee, function, [scval(arg) for arg in args], scval(result), signers, calls, error, message)


def invocation_of(outermost: Call, source: str) -> xdr.InvokeHostFunctionOp:
    """Returns the operation that makes a call, in a transaction whose source account is `source`."""
    name = xdr.SCSymbol(outermost.function.encode())
    args = xdr.InvokeContractArgs(sc_address(outermost.contract), name, outermost.args)
    kind = xdr.SorobanAuthorizedFunctionType.SOROBAN_AUTHORIZED_FUNCTION_TYPE_CONTRACT_FN
    allowed = xdr.SorobanAuthorizedInvocation(xdr.SorobanAuthorizedFunction(kind, contract_fn=args), [])
    return xdr.InvokeHostFunctionOp(
        xdr.HostFunction(xdr.HostFunctionType.HOST_FUNCTION_TYPE_INVOKE_CONTRACT, invoke_contract=args),
        [xdr.SorobanAuthorizationEntry(_credentials(signer, source), allowed) for signer in outermost.signers],
    )


def _credentials(signer: str, source: str) -> xdr.SorobanCredentials:
    if signer == source:
        return xdr.SorobanCredentials(xdr.SorobanCredentialsType.SOROBAN_CREDENTIALS_SOURCE_ACCOUNT)
    signed = xdr.SorobanAddressCredentials(sc_address(signer), xdr.Int64(0), xdr.Uint32(0), sdk.to_void())
    return xdr.SorobanCredentials(xdr.SorobanCredentialsType.SOROBAN_CREDENTIALS_ADDRESS, address=signed)


def callees_of(made: Call) -> list[str]:
    """Returns the contract of this call and of each call inside it."""
    return [made.contract, *(callee for inner in made.calls for callee in callees_of(inner))]


def _passes_on(caller: Call) -> Call | None:
    """Returns the call whose failure makes its caller fail too, if there is one."""
    return caller.calls[-1] if caller.error and caller.calls and caller.calls[-1].error == caller.error else None


def diagnostics_of(made: Call, caller: Call | None = None, *, is_undone: bool = False) -> Iterator[xdr.DiagnosticEvent]:
    """Yields the host's reports of a call, in order. `is_undone` says that a call around this one fails."""
    is_undone = is_undone or made.error is not None
    # The host reports no arguments as Void, one as itself, and more as a Vec.
    args = made.args if len(made.args) > 1 else made.args[0] if made.args else None
    name = sdk.to_symbol(made.function)
    topics = ["fn_call", StrKey.decode_contract(made.contract), name]
    yield xdr.DiagnosticEvent(not is_undone, diagnostic(caller.contract if caller else None, topics, args))
    for inner in made.calls:
        yield from diagnostics_of(inner, made, is_undone=is_undone)
    if made.error is None:
        yield xdr.DiagnosticEvent(not is_undone, diagnostic(made.contract, ["fn_return", name], made.result))
        return
    error = xdr.SCVal(xdr.SCValType.SCV_ERROR, error=made.error)
    message = "escalating error to VM trap from failed host function call: call" if _passes_on(made) else made.message
    yield xdr.DiagnosticEvent(False, diagnostic(made.contract, ["error", error], sdk.to_string(message)))
    if caller:
        problem = "contract call failed" if _passes_on(caller) is made else "contract try_call failed"
        yield xdr.DiagnosticEvent(False, diagnostic(caller.contract, ["error", error], [problem, name, made.args]))
    else:
        yield xdr.DiagnosticEvent(False, diagnostic(None, ["host_fn_failed", error]))
