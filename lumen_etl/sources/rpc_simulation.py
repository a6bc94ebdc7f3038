"""Runs a call through `simulateTransaction`. Nothing is signed or submitted."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
from stellar_sdk import Account, Address, StrKey, TransactionBuilder, xdr

from lumen_etl.chain.networks import Network
from lumen_etl.chain.positions import INDEX_BITS, OPERATION_BITS
from lumen_etl.errors import ArgumentError, LumenError
from lumen_etl.sources.rpc import RpcClient, RpcError
from lumen_etl.xdr.compose import LooseRecord, loose_change, loose_event

_NOBODY = StrKey.encode_ed25519_public_key(bytes(32))
_FIRST_POSITION = 1 << OPERATION_BITS + INDEX_BITS
_CONTRACT_ERROR = re.compile(r"Error\(Contract, #(\d{1,10})\)")


class SimulationError(LumenError):
    """The server ran the call, and it failed. A contract's own error has a `code`, and `raised_by` names it."""

    def __init__(self, message: str, code: int | None, raised_by: str | None) -> None:
        super().__init__(message)
        self.code, self.raised_by = code, raised_by


class _Result(msgspec.Struct):
    xdr: bytes


class _StateChange(msgspec.Struct):
    key: bytes
    before: bytes | None = None
    after: bytes | None = None


class _Reply(msgspec.Struct, rename="camel"):
    latest_ledger: int
    error: str = ""
    results: list[_Result] | None = None
    min_resource_fee: int = 0
    events: list[bytes] | None = None
    state_changes: list[_StateChange] | None = None


@dataclass(frozen=True)
class Simulation:
    """A successful call: its result as ScVal XDR, and its events and storage changes in `effects`."""

    ledger: int
    result: bytes
    min_resource_fee: int
    effects: list[LooseRecord]


def invocation(network: Network, contract: str, function: str, args: Sequence[xdr.SCVal], source: str | None) -> str:
    """Returns, in base64, an unsigned transaction that makes the call, with fee 0 and sequence 0."""
    try:
        builder = TransactionBuilder(Account(source or _NOBODY, -1), network.passphrase, base_fee=0)
    except ValueError:
        raise ArgumentError("source_account: expected a G… or M… strkey") from None
    builder.add_time_bounds(0, 0).append_invoke_contract_function_op(contract, function, args)
    return builder.build().to_xdr()


def simulate(client: RpcClient, envelope: str) -> Simulation:
    """Simulates a transaction, and raises SimulationError if its call fails."""
    reply = client.call("simulateTransaction", {"transaction": envelope}, _Reply)
    try:
        events = [xdr.DiagnosticEvent.from_xdr_bytes(event) for event in reply.events or ()]
        effects = [*_events(events), *_changes(reply.state_changes or [])]
    except (ValueError, EOFError, RecursionError) as error:
        raise RpcError(f"simulateTransaction gave XDR that cannot be read: {error!r}") from None
    if reply.error:
        # What follows is the host's event log and backtrace.
        summary = " ".join(re.split(r"Event log|Backtrace", client.redact(reply.error))[0].split())[:500]
        code = int(match[1]) if (match := _CONTRACT_ERROR.search(summary)) else None
        raise SimulationError(summary, code, _failing_contract(events, code))
    if not reply.results:
        raise RpcError("simulateTransaction gave no result")
    return Simulation(reply.latest_ledger, reply.results[0].xdr, reply.min_resource_fee, effects)


def _emitter(event: xdr.ContractEvent) -> str:
    return StrKey.encode_contract(event.contract_id.contract_id.hash) if event.contract_id else ""


def _failing_contract(events: list[xdr.DiagnosticEvent], code: int | None) -> str | None:
    """Returns the innermost contract that failed with this code. Its callers only pass the error on."""
    for event in (diagnostic.event for diagnostic in events):
        for topic in event.body.v0.topics[1:2] if event.body.v0 else ():
            if topic.error and topic.error.contract_code and topic.error.contract_code.uint32 == code:
                return _emitter(event) or None
    return None


def _events(events: list[xdr.DiagnosticEvent]) -> Iterator[LooseRecord]:
    """Yields the events that the call would emit, without diagnostics and those of calls that were rolled back."""
    kept = (d.event for d in events if d.in_successful_contract_call and d.event.type.name != "DIAGNOSTIC")
    for position, event in enumerate(kept, _FIRST_POSITION):
        assert event.body.v0
        parts = [part.to_xdr_bytes() for part in (*event.body.v0.topics, event.body.v0.data)]
        yield loose_event(position, _emitter(event), event.type.name.lower(), parts)


def _changes(changes: list[_StateChange]) -> Iterator[LooseRecord]:
    """Yields the changes that the call would make to contracts' storage, without nonces."""
    for position, change in enumerate(changes, _FIRST_POSITION):
        key = xdr.LedgerKey.from_xdr_bytes(change.key).contract_data
        if key and key.key.type != xdr.SCValType.SCV_LEDGER_KEY_NONCE:
            after = xdr.LedgerEntry.from_xdr_bytes(change.after).data.contract_data if change.after else None
            yield loose_change(
                position,
                Address.from_xdr_sc_address(key.contract).address,
                "removed" if after is None else "updated" if change.before else "created",
                key.durability.name.lower(),
                key.key.to_xdr_bytes(),
                after.val.to_xdr_bytes() if after else None,
            )
