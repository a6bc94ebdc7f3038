"""Implements the dev network's `getLedgerEntries` and `simulateTransaction`, which runs Python in the place of WASM."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stellar_sdk import Address, xdr

from lumen_etl.pipeline.batch import Batch, in_batches
from lumen_etl.testing import actions
from lumen_etl.testing.actions import Effect, diagnostic, scval
from lumen_etl.testing.chain import Ledgers
from lumen_etl.xdr.scan import Scanner

Json = dict[str, Any]
_LIFETIME = 100_000


@dataclass(frozen=True)
class Returns:
    """A simulated function's result, with the events and writes that it makes."""

    value: Any = None
    effects: Sequence[Effect] = ()


class ContractError(Exception):
    """Raised by a simulated function, with a code of its error enum."""

    def __init__(self, code: int, raised_by: str | None = None) -> None:
        self.code, self.raised_by = code, raised_by


Function = Callable[..., Any]  # It takes ScVals, and returns a `Returns` or anything that `scval` takes.


class State:
    """Every storage entry and WASM module as of the newest ledger. It is brought up to date when it is read."""

    def __init__(self, ledgers: Ledgers) -> None:
        self._ledgers, self._next = ledgers, ledgers.first
        self._lock = threading.Lock()
        self._data: dict[tuple[str, bytes, bool], tuple[bytes, int, bool]] = {}
        self._code: dict[bytes, tuple[bytes, int]] = {}

    def _catch_up(self) -> None:
        """Applies the ledgers that have closed since the last call. An evicted persistent entry stays, as archived."""
        with self._lock:
            sequences = range(self._next, self._ledgers.latest + 1)
            for group in in_batches(map(Scanner().scan_one, map(self._ledgers.meta, sequences))) if sequences else ():
                self._code |= {hashlib.sha256(m).digest(): (m, one.header.sequence) for one in group for m in one.wasms}
                columns = "contract_id", "key", "durability", "value", "ledger", "change_type"
                for contract, key, durability, value, ledger, kind in Batch.of(group).changes.select(columns).rows():
                    place = contract, key, durability == "temporary"
                    stored = self._data.pop(place, None)
                    if value:
                        self._data[place] = value, ledger, True
                    elif stored and kind == "evicted" and durability == "persistent":
                        self._data[place] = stored[0], stored[1], False
            self._next = sequences.stop

    def find(self, key: xdr.LedgerKey) -> tuple[xdr.LedgerEntry, int, bool] | None:
        """Returns the entry under a key, the ledger that last changed it, and whether it is live and not archived."""
        self._catch_up()
        change = None
        if key.contract_code and (code := self._code.get(key.contract_code.hash.hash)):
            change, ledger, is_live = actions.upload(code[0]), code[1], True
        elif data := key.contract_data:
            owner, temporary = Address.from_xdr_sc_address(data.contract).address, data.durability.name == "TEMPORARY"
            if stored := self._data.get((owner, data.key.to_xdr_bytes(), temporary)):
                value, ledger, is_live = stored
                change = actions.write(
                    owner, data.key, xdr.SCVal.from_xdr_bytes(value), created=True, temporary=temporary
                )
        return (change.created, ledger, is_live) if change and change.created else None

    def entries(self, keys: Iterable[xdr.LedgerKey], latest: int) -> list[Json]:
        """Returns the entries that exist, in the JSON shape of `getLedgerEntries`."""
        return [
            {
                "key": key.to_xdr(),
                "xdr": found[0].data.to_xdr(),
                "lastModifiedLedgerSeq": found[1],
                "liveUntilLedgerSeq": (latest + _LIFETIME) * found[2],
            }
            for key in keys
            if (found := self.find(key))
        ]

    def simulate(self, envelope: str, functions: Mapping[tuple[str, str], Function], latest: int) -> Json:
        """Runs the Python function that an envelope invokes, and returns the JSON of `simulateTransaction`."""
        try:
            parsed: Any = xdr.TransactionEnvelope.from_xdr(envelope)
            (operation,) = parsed.v1.tx.operations
            call = operation.body.invoke_host_function_op.host_function.invoke_contract
            contract, name = Address.from_xdr_sc_address(call.contract_address).address, call.function_name.sc_symbol
        except (ValueError, EOFError, AttributeError):
            return {"error": "Could not unmarshal transaction", "latestLedger": 0}
        if (function := functions.get((contract, name.decode()))) is None:
            return {
                "error": "HostError: Error(WasmVm, MissingValue)\n\nEvent log (newest first):\n",
                "latestLedger": latest,
            }
        try:
            result = function(*call.args)
        except ContractError as failure:
            code = xdr.SCError(xdr.SCErrorType.SCE_CONTRACT, contract_code=xdr.Uint32(failure.code))
            note = diagnostic(failure.raised_by or contract, ["error", xdr.SCVal(xdr.SCValType.SCV_ERROR, error=code)])
            error = f"HostError: Error(Contract, #{failure.code})\n\nEvent log (newest first):\n"
            return {"error": error, "events": [xdr.DiagnosticEvent(False, note).to_xdr()], "latestLedger": latest}
        result = result if isinstance(result, Returns) else Returns(result)
        events = [diagnostic(None, ["fn_call"]), *(e for e in result.effects if isinstance(e, xdr.ContractEvent))]
        return {
            "latestLedger": latest,
            "minResourceFee": str(50_000 + 5_000 * len(result.effects)),
            "results": [{"auth": [], "xdr": scval(result.value).to_xdr()}],
            "events": [xdr.DiagnosticEvent(True, event).to_xdr() for event in events],
            "stateChanges": [self._change(e) for e in result.effects if isinstance(e, xdr.LedgerEntryChange)],
        }

    def _change(self, change: xdr.LedgerEntryChange) -> Json:
        """Returns a simulated write as one of the reply's `stateChanges`."""
        after, key = change.created or change.updated, actions.key_of(change)
        assert key
        before = self.find(key)
        kind = "deleted" if not after else "updated" if before else "created"
        return {
            "type": kind,
            "key": key.to_xdr(),
            "before": before and before[0].to_xdr(),
            "after": after and after.to_xdr(),
        }
