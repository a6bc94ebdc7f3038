"""Builds the *effects* of a simulated transaction, each in one line: events, and changes to ledger entries."""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from stellar_sdk import Address, StrKey, xdr
from stellar_sdk import scval as sdk

from lumen_etl.chain.addresses import ANY_ADDRESS

Effect = xdr.ContractEvent | xdr.LedgerEntryChange
INSTANCE_KEY = xdr.SCVal(xdr.SCValType.SCV_LEDGER_KEY_CONTRACT_INSTANCE)


def account(name: str) -> str:
    """Returns an account address that is always the same for this name."""
    return StrKey.encode_ed25519_public_key(hashlib.sha256(f"account {name}".encode()).digest())


def contract(name: str) -> str:
    """Returns a contract address that is always the same for this name."""
    return StrKey.encode_contract(hashlib.sha256(f"contract {name}".encode()).digest())


def pool(name: str) -> str:
    """Returns the address of a classic liquidity pool that is always the same for this name."""
    return StrKey.encode_liquidity_pool(hashlib.sha256(f"pool {name}".encode()).digest())


@lru_cache(maxsize=4096)
def sc_address(address: str) -> xdr.SCAddress:
    """Returns an address as XDR. The object is shared, so do not change it."""
    return Address(address).to_xdr_sc_address()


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
            return xdr.SCVal(xdr.SCValType.SCV_ADDRESS, address=sc_address(value))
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
        sc_address(emitter).contract_id if emitter else None,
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


def _kind_of_write(created: bool, restored: bool) -> str:
    return "created" if created else "restored" if restored else "updated"


def entry_change(data: xdr.LedgerEntryData, kind: str) -> xdr.LedgerEntryChange:
    """Wraps an entry's data in a change of this kind: `created`, `updated`, `restored` or `state`."""
    entry = xdr.LedgerEntry(xdr.Uint32(0), data, xdr.LedgerEntryExt(0))
    return xdr.LedgerEntryChange(xdr.LedgerEntryChangeType[f"LEDGER_ENTRY_{kind.upper()}"], **{kind: entry})  # type: ignore[arg-type]


def write(
    owner: str, key: Any, value: Any, *, created: bool = False, restored: bool = False, temporary: bool = False
) -> xdr.LedgerEntryChange:
    """Returns a write to a contract's storage. It is an update, unless it is `created` or `restored`."""
    address = sc_address(owner)
    data = xdr.ContractDataEntry(xdr.ExtensionPoint(0), address, scval(key), _durability(temporary), scval(value))
    kind = _kind_of_write(created, restored)
    return entry_change(xdr.LedgerEntryData(xdr.LedgerEntryType.CONTRACT_DATA, contract_data=data), kind)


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
    return entry_change(xdr.LedgerEntryData(xdr.LedgerEntryType.CONTRACT_CODE, contract_code=code), "created")


def evict(owner: str, key: Any, *, temporary: bool = False) -> xdr.LedgerKey:
    """Returns the eviction of a storage entry. Give it to `Chain.close`, since it belongs to no transaction."""
    data = xdr.LedgerKeyContractData(sc_address(owner), scval(key), _durability(temporary))
    return xdr.LedgerKey(xdr.LedgerEntryType.CONTRACT_DATA, contract_data=data)


def remove(owner: str, key: Any, *, temporary: bool = False) -> xdr.LedgerEntryChange:
    removed = evict(owner, key, temporary=temporary)
    return xdr.LedgerEntryChange(xdr.LedgerEntryChangeType.LEDGER_ENTRY_REMOVED, removed=removed)


def evict_wasm(wasm_hash: bytes) -> xdr.LedgerKey:
    """Returns the eviction of a WASM module. Give it to `Chain.close`, since it belongs to no transaction."""
    return xdr.LedgerKey(
        xdr.LedgerEntryType.CONTRACT_CODE, contract_code=xdr.LedgerKeyContractCode(xdr.Hash(wasm_hash))
    )


class LifetimeWrite(xdr.LedgerEntryChange):
    """A change to a TTL entry. It keeps the `key` whose hash the entry holds, for the transaction's footprint."""

    def __init__(self, key: xdr.LedgerKey, live_until: int | None, kind: str) -> None:
        self.key, key_hash = key, xdr.Hash(hashlib.sha256(key.to_xdr_bytes()).digest())
        if live_until is None:
            removed = xdr.LedgerKey(xdr.LedgerEntryType.TTL, ttl=xdr.LedgerKeyTtl(key_hash))
            super().__init__(xdr.LedgerEntryChangeType.LEDGER_ENTRY_REMOVED, removed=removed)
        else:
            data = xdr.LedgerEntryData(xdr.LedgerEntryType.TTL, ttl=xdr.TTLEntry(key_hash, xdr.Uint32(live_until)))
            super().__init__(**vars(entry_change(data, kind)))


def lifetime(
    owner: str,
    key: Any,
    live_until: int | None,
    *,
    created: bool = False,
    restored: bool = False,
    temporary: bool = False,
) -> xdr.LedgerEntryChange:
    """Returns a write of the last ledger in which a storage entry is live. None removes the lifetime.

    It is an extension, unless it is `created` or `restored`. The key of a contract's instance is `INSTANCE_KEY`.
    """
    return LifetimeWrite(evict(owner, key, temporary=temporary), live_until, _kind_of_write(created, restored))


def wasm_lifetime(
    wasm_hash: bytes, live_until: int, *, created: bool = False, restored: bool = False
) -> xdr.LedgerEntryChange:
    """Returns a write of the last ledger in which a WASM module is live."""
    return LifetimeWrite(evict_wasm(wasm_hash), live_until, _kind_of_write(created, restored))


def key_of(change: xdr.LedgerEntryChange) -> xdr.LedgerKey | None:
    """Returns the key of the storage entry or WASM module that a change concerns, and None for other entries."""
    if isinstance(change, LifetimeWrite):
        return change.key
    if change.removed:
        return change.removed if change.removed.contract_data else None
    entry = change.created or change.updated or change.restored
    if entry and (data := entry.data.contract_data):
        place = xdr.LedgerKeyContractData(data.contract, data.key, data.durability)
        return xdr.LedgerKey(xdr.LedgerEntryType.CONTRACT_DATA, contract_data=place)
    return evict_wasm(entry.data.contract_code.hash.hash) if entry and entry.data.contract_code else None


def diagnostic(reporter: str | None, topics: Sequence[Any], value: Any = None) -> xdr.ContractEvent:
    """Returns an event that the host reports for debugging, while `reporter` is the running contract."""
    report = event(reporter, topics, value)
    report.type = xdr.ContractEventType.DIAGNOSTIC
    return report
