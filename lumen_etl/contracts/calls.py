"""Names the arguments and the result of a contract call by the function that its contract's interface declares."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from lumen_etl.contracts.naming import name_parts
from lumen_etl.contracts.spec import Enum, Field, Function, Interface, Type


class DecodedCall(NamedTuple):
    """A call's function, arguments and result, decoded to JSON values."""

    function: str
    args: list[Any]
    is_inner: bool
    """Whether a contract made the call. Its arguments are then known only from the host's report."""
    has_returned: bool
    result: Any


def name_call(interfaces: Iterable[Interface], call: DecodedCall) -> dict[str, Any] | None:
    """Returns `args` and `result`, named by the first interface that has a function which fits the call, or None.

    Each argument, and the result, is a `type` with a `value`. `result` is None if the call did not return.
    """
    for interface in interfaces:
        function = interface.function(call.function)
        if function is None or (args := _arguments_for(function, call)) is None:
            continue
        named = {
            field.name: _typed(interface, field.type, arg) for field, arg in zip(function.inputs, args, strict=True)
        }
        return {"args": named, "result": _typed(interface, function.result, call.result) if call.has_returned else None}
    return None


def _arguments_for(function: Function, call: DecodedCall) -> list[Any] | None:
    """Returns one value for each of the function's inputs, or None if the call has another number of arguments."""
    if len(call.args) == len(function.inputs):
        return call.args
    if call.is_inner and len(function.inputs) == 1:
        # The host reports one Vec just as it does several arguments, and one Void just as it does none.
        return [call.args or None]
    return None


def _typed(interface: Interface, declared: Type, value: Any) -> dict[str, Any]:
    return {"type": str(declared), "value": name_parts(interface, declared, value)}


def _asset_function(name: str, returns: str = "", /, **inputs: str) -> Function:
    """Declares a function of the asset contract. A trailing `_` in an input's name is dropped, as in `from_`."""
    fields = tuple(Field(key.removesuffix("_"), Type(kind)) for key, kind in inputs.items())
    return Function(name, "", fields, (Type(returns),) if returns else ())


_ASSET_ERRORS = (
    ("InternalError", 1),
    ("OperationNotSupportedError", 2),
    ("AlreadyInitializedError", 3),
    ("UnauthorizedError", 4),
    ("AuthenticationError", 5),
    ("AccountMissingError", 6),
    ("AccountIsNotClassic", 7),
    ("NegativeAmountError", 8),
    ("AllowanceError", 9),
    ("BalanceError", 10),
    ("BalanceDeauthorizedError", 11),
    ("OverflowError", 12),
    ("TrustlineMissingError", 13),
    ("InsufficientAccountReserve", 14),
    ("TooManyAccountSubentries", 15),
)

ASSET_INTERFACE = Interface(
    functions=(
        _asset_function("admin", "Address"),
        _asset_function("allowance", "i128", from_="Address", spender="Address"),
        _asset_function("approve", from_="Address", spender="Address", amount="i128", expiration_ledger="u32"),
        _asset_function("authorized", "bool", id="Address"),
        _asset_function("balance", "i128", id="Address"),
        _asset_function("burn", from_="Address", amount="i128"),
        _asset_function("burn_from", spender="Address", from_="Address", amount="i128"),
        _asset_function("clawback", from_="Address", amount="i128"),
        _asset_function("decimals", "u32"),
        _asset_function("mint", to="Address", amount="i128"),
        _asset_function("name", "String"),
        _asset_function("set_admin", new_admin="Address"),
        _asset_function("set_authorized", id="Address", authorize="bool"),
        _asset_function("symbol", "String"),
        _asset_function("transfer", from_="Address", to="MuxedAddress", amount="i128"),
        _asset_function("transfer_from", spender="Address", from_="Address", to="Address", amount="i128"),
        _asset_function("trust", addr="Address"),
    ),
    definitions=(Enum("ContractError", "", _ASSET_ERRORS, is_error=True),),
)
"""The functions and errors of a Stellar Asset Contract, which is part of the host and has no WASM to declare them."""
