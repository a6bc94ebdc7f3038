"""Builds what a simulated transaction does. Each *action*, an event or a storage write, takes one line."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stellar_sdk import Address, StrKey, xdr
from stellar_sdk import scval as sdk

from lumen_etl.chain.addresses import ANY_ADDRESS

Action = xdr.ContractEvent | xdr.LedgerEntryChange
INSTANCE_KEY = xdr.SCVal(xdr.SCValType.SCV_LEDGER_KEY_CONTRACT_INSTANCE)


def account(name: str) -> str:
    """Returns an account address that is always the same for this name."""
    return StrKey.encode_ed25519_public_key(hashlib.sha256(f"account {name}".encode()).digest())


def contract(name: str) -> str:
    """Returns a contract address that is always the same for this name."""
    return StrKey.encode_contract(hashlib.sha256(f"contract {name}".encode()).digest())


def scval(value: Any) -> xdr.SCVal:
    """Converts a Python value to an ScVal.

    An int becomes an i128. A str becomes an Address if it is one, else a Symbol if it can be one, else a String. For
    any other type of ScVal, pass what `stellar_sdk.scval` makes.
    """
    match value:
        case xdr.SCVal():
            return value
        case None:
            return sdk.to_void()
        case bool():
            return sdk.to_bool(value)
        case int():
            return sdk.to_int128(value)
        case bytes():
            return sdk.to_bytes(value)
        case str() if re.fullmatch(ANY_ADDRESS, value):
            return sdk.to_address(value)
        case str():
            return sdk.to_symbol(value) if re.fullmatch(r"[A-Za-z0-9_]{0,32}", value) else sdk.to_string(value)
        case list() | tuple():
            return sdk.to_vec([scval(item) for item in value])
        case dict():
            entries = [xdr.SCMapEntry(scval(key), scval(item)) for key, item in value.items()]
            return xdr.SCVal(xdr.SCValType.SCV_MAP, map=xdr.SCMap(entries))
    raise TypeError(f"there is no ScVal for {type(value).__name__}")


def event(emitter: str | None, topics: Sequence[Any], value: Any = None, *, system: bool = False) -> xdr.ContractEvent:
    """Returns an event that a contract emits. `scval` converts the topics and the value."""
    return xdr.ContractEvent(
        xdr.ExtensionPoint(0),
        xdr.ContractID(xdr.Hash(StrKey.decode_contract(emitter))) if emitter else None,
        xdr.ContractEventType.SYSTEM if system else xdr.ContractEventType.CONTRACT,
        xdr.ContractEventBody(0, xdr.ContractEventV0([scval(topic) for topic in topics], scval(value))),
    )


def _token_event(token: str, topics: list[str], amount: int, asset: str | None) -> xdr.ContractEvent:
    return event(token, [*topics, *([sdk.to_string(asset)] if asset else [])], amount)


def transfer(token: str, sender: str, recipient: str, amount: int, *, asset: str | None = None) -> xdr.ContractEvent:
    """Returns a token's transfer event. `asset` adds an asset contract's last topic: `native` or `CODE:ISSUER`."""
    return _token_event(token, ["transfer", sender, recipient], amount, asset)


def mint(token: str, recipient: str, amount: int, *, asset: str | None = None) -> xdr.ContractEvent:
    return _token_event(token, ["mint", recipient], amount, asset)


def burn(token: str, holder: str, amount: int, *, asset: str | None = None) -> xdr.ContractEvent:
    return _token_event(token, ["burn", holder], amount, asset)


def upgrade(upgraded: str, old_wasm_hash: bytes, new_wasm_hash: bytes) -> xdr.ContractEvent:
    """Returns the system event that the host emits when a contract replaces its code."""
    return event(upgraded, ["executable_update", ["Wasm", old_wasm_hash], ["Wasm", new_wasm_hash]], [], system=True)


def _durability(temporary: bool) -> xdr.ContractDataDurability:
    return xdr.ContractDataDurability.TEMPORARY if temporary else xdr.ContractDataDurability.PERSISTENT


def _entry(data: xdr.LedgerEntryData, kind: str) -> xdr.LedgerEntryChange:
    """Wraps an entry's data in a change of this kind: `created`, `updated` or `restored`."""
    entry = xdr.LedgerEntry(xdr.Uint32(0), data, xdr.LedgerEntryExt(0))
    return xdr.LedgerEntryChange(xdr.LedgerEntryChangeType[f"LEDGER_ENTRY_{kind.upper()}"], **{kind: entry})  # type: ignore[arg-type]


def write(
    owner: str, key: Any, value: Any, *, created: bool = False, restored: bool = False, temporary: bool = False
) -> xdr.LedgerEntryChange:
    """Returns a write to a contract's storage. It is an update, unless it is `created` or `restored`."""
    address = Address(owner).to_xdr_sc_address()
    data = xdr.ContractDataEntry(xdr.ExtensionPoint(0), address, scval(key), _durability(temporary), scval(value))
    kind = "created" if created else "restored" if restored else "updated"
    return _entry(xdr.LedgerEntryData(xdr.LedgerEntryType.CONTRACT_DATA, contract_data=data), kind)


def instance(
    owner: str, code: bytes | xdr.ContractExecutable | None, storage: Any = None, *, created: bool = False
) -> xdr.LedgerEntryChange:
    """Returns a write of a contract's instance, which holds its code and its instance storage.

    `code` is a WASM hash, or None for a Stellar Asset Contract. `storage` is a dict, or a list of pairs.
    """
    if not isinstance(code, xdr.ContractExecutable):
        kind = xdr.ContractExecutableType(0 if code else 1)
        code = xdr.ContractExecutable(kind, wasm_hash=xdr.Hash(code) if code else None)
    pairs = storage.items() if isinstance(storage, dict) else storage or ()
    entries = xdr.SCMap([xdr.SCMapEntry(scval(key), scval(item)) for key, item in pairs]) if storage else None
    value = xdr.SCVal(xdr.SCValType.SCV_CONTRACT_INSTANCE, instance=xdr.SCContractInstance(code, entries))
    return write(owner, INSTANCE_KEY, value, created=created)


def upload(module: bytes) -> xdr.LedgerEntryChange:
    """Returns the upload of a WASM module."""
    code = xdr.ContractCodeEntry(xdr.ContractCodeEntryExt(0), xdr.Hash(hashlib.sha256(module).digest()), module)
    return _entry(xdr.LedgerEntryData(xdr.LedgerEntryType.CONTRACT_CODE, contract_code=code), "created")


def evict(owner: str, key: Any, *, temporary: bool = False) -> xdr.LedgerKey:
    """Returns the eviction of a storage entry. Give it to `Chain.close`, since it belongs to no transaction."""
    data = xdr.LedgerKeyContractData(Address(owner).to_xdr_sc_address(), scval(key), _durability(temporary))
    return xdr.LedgerKey(xdr.LedgerEntryType.CONTRACT_DATA, contract_data=data)


def remove(owner: str, key: Any, *, temporary: bool = False) -> xdr.LedgerEntryChange:
    removed = evict(owner, key, temporary=temporary)
    return xdr.LedgerEntryChange(xdr.LedgerEntryChangeType.LEDGER_ENTRY_REMOVED, removed=removed)


@dataclass(frozen=True)
class Transaction:
    """A transaction for `Chain.close`. Make one with `transaction`, or from the meta of a real one."""

    meta: xdr.TransactionMeta
    failed: bool = False
    hash: bytes | None = None


def transaction(*actions: Action, fee: xdr.ContractEvent | None = None, failed: bool = False) -> Transaction:
    """Returns a transaction whose one operation does the actions. A failed one keeps only its `fee` event."""
    changes = xdr.LedgerEntryChanges([action for action in actions if isinstance(action, xdr.LedgerEntryChange)])
    events = [action for action in actions if isinstance(action, xdr.ContractEvent)]
    operations = [] if failed else [xdr.OperationMetaV2(xdr.ExtensionPoint(0), changes, events)]
    fees = [xdr.TransactionEvent(xdr.TransactionEventStage.TRANSACTION_EVENT_STAGE_BEFORE_ALL_TXS, fee)] if fee else []
    nothing = xdr.LedgerEntryChanges([])
    meta = xdr.TransactionMetaV4(xdr.ExtensionPoint(0), nothing, operations, nothing, None, fees, [])
    return Transaction(xdr.TransactionMeta(4, v4=meta), failed)
