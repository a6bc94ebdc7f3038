"""Adds the field `enriched` to rows of `calls`. It is computed on each read and never stored.

It names a call's arguments and result by the *interface* (the spec) that the callee had at the time, and its error by
that of the contract which raised it.
"""

from collections.abc import Sequence
from itertools import takewhile

import msgspec

from lumen_api.queries.lookups import is_asset
from lumen_api.reader import Reader
from lumen_etl.chain.positions import LAST_INDEX, parse_id
from lumen_etl.contracts.calls import ASSET_INTERFACE, DecodedCall, name_call
from lumen_etl.contracts.spec import Interface
from lumen_etl.contracts.timeline import executables_at, is_wasm
from lumen_etl.plugin.api import Row

_decode = msgspec.json.Decoder().decode


def add_names(reader: Reader, calls: Sequence[Row]) -> None:
    """Gives each row its `enriched`, which is None if no interface names any part of the call."""
    for row in calls:
        has_returned = row["result"] is not None
        result = _decode(row["result"]) if has_returned else None
        args = _decode(row["args"])
        named = None
        if isinstance(args, list):  # Arguments that cannot be decoded are one object with their XDR.
            call = DecodedCall(row["function"], args, row["depth"] > 0, has_returned, result)
            named = name_call(_interfaces_at(reader, row["contract_id"], row), call)
        error = _error_name(reader, row)
        row["enriched"] = (named or {"args": None, "result": None}) | {"error": error} if named or error else None


def _error_name(reader: Reader, call: Row) -> str | None:
    """Returns the name of a contract's error code. The host's own errors have names already."""
    if not call["error"] or not call["raised_by"] or (error := _decode(call["error"])).get("type") != "Contract":
        return None
    names = (interface.error_name(error["code"]) for interface in _interfaces_at(reader, call["raised_by"], call))
    return next(filter(None, names), None)


def _interfaces_at(reader: Reader, contract: str, call: Row) -> list[Interface]:
    """Returns the interfaces that a contract had during a call's operation: two if that upgraded it, the old one first.

    The list stops at one that is unknown, since that could be the right one.
    """
    place = parse_id(call["call_id"])
    assert place
    executables = executables_at(reader.timeline(contract), place[0], place[1] | LAST_INDEX)
    if not any(map(is_wasm, executables)):
        return [ASSET_INTERFACE] if is_asset(reader, contract) else []
    specs = (reader.spec(executable) if is_wasm(executable) else None for executable in executables)
    return [spec.interface for spec in takewhile(bool, specs) if spec and spec.interface]
