"""Names the members of the XDR enums that the detail tables show, such as result codes and operations' types."""

import re
from functools import cache

from lumen_etl.xdr.definitions import enum_members

# A call's result code belongs to one of three enums, which are told apart by adding one of these.
TRANSACTION_CODES, OPERATION_CODES, INVOCATION_CODES = 0, 1000, 2000


@cache
def enum_names(enum: str, prefix: str = "") -> dict[int, str]:
    """Returns an XDR enum's members by value, in snake case and without the prefix: `txBAD_SEQ` is `tx_bad_seq`."""
    members = enum_members(enum).items()
    return {value: re.sub("^(tx|op)", r"\1_", name.removeprefix(prefix)).lower() for value, name in members}


@cache
def call_codes() -> dict[int, str]:
    """Returns the name of each result code that a call can have, by the number that the scanner gives it."""
    enums = {
        TRANSACTION_CODES: enum_names("TransactionResultCode"),
        OPERATION_CODES: enum_names("OperationResultCode"),
        INVOCATION_CODES: enum_names("InvokeHostFunctionResultCode", "INVOKE_HOST_FUNCTION_"),
    }
    return {offset + value: name for offset, names in enums.items() for value, name in names.items()}
