"""Reads contracts' instances and code with RPC's `getLedgerEntries`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from stellar_sdk import Address, xdr

from lumen_etl.contracts import timeline
from lumen_etl.contracts.timeline import Observation
from lumen_etl.sources.rpc import RpcClient, RpcError

T = TypeVar("T")
MAX_KEYS = 200
INSTANCE_KEY = xdr.SCVal(xdr.SCValType.SCV_LEDGER_KEY_CONTRACT_INSTANCE)


class _Entry(msgspec.Struct, rename="camel"):
    key: bytes
    xdr: bytes
    last_modified_ledger_seq: int


class _Reply(msgspec.Struct, rename="camel"):
    latest_ledger: int
    entries: list[_Entry] | None = None


@dataclass(frozen=True)
class EntryReading(Generic[T]):
    """Says that an entry had `value` from the end of ledger `modified` to the end of ledger `latest`."""

    value: T
    modified: int
    latest: int

    def observation(self, executable: str) -> Observation:
        """Returns the observation that a contract ran this executable for as long as the entry was unchanged."""
        return Observation(timeline.end_of(self.modified), timeline.end_of(max(self.latest, self.modified)), executable)


def read_instances(client: RpcClient, contracts: Sequence[str]) -> tuple[dict[str, EntryReading[xdr.SCVal]], int]:
    """Returns the instances that exist, archived or not, by contract, and the ledger that the server was at."""
    found, latest = _read(client, {c: _data_key(Address(c).to_xdr_sc_address(), INSTANCE_KEY) for c in contracts})
    return {
        contract: EntryReading(data.contract_data.val, modified, latest)
        for contract, (data, modified) in found.items()
        if data.contract_data and data.contract_data.val.instance
    }, latest


def executable_in(instance: xdr.SCVal) -> str:
    assert instance.instance
    return timeline.executable_of(instance.instance.executable.to_xdr_bytes())


def read_references(client: RpcClient, references: Sequence[str]) -> dict[str, EntryReading[str]]:
    """Returns the WASM hash that each reference (CAP-85) points to, leaving out those that point nowhere."""
    keys = {}
    for name in references:
        target = xdr.ContractExecutableExternalRef.from_xdr_bytes(timeline.reference_xdr(name))
        tag = xdr.SCVal(xdr.SCValType.SCV_EXECUTABLE_TAG, executable_tag=target.tag)
        keys[name] = _data_key(target.executable_owner, tag)
    found, latest = _read(client, keys)
    return {
        name: EntryReading(target_hash.sc_bytes.hex(), modified, latest)
        for name, (data, modified) in found.items()
        if data.contract_data and (target_hash := data.contract_data.val.bytes) and len(target_hash.sc_bytes) == 32
    }


def read_wasms(client: RpcClient, hashes: Sequence[str]) -> dict[str, bytes]:
    """Returns the WASM modules that exist, by hash. A module that does not match its hash counts as missing."""
    keys = {
        name: xdr.LedgerKey(
            xdr.LedgerEntryType.CONTRACT_CODE, contract_code=xdr.LedgerKeyContractCode(xdr.Hash(bytes.fromhex(name)))
        )
        for name in hashes
    }
    return {
        name: data.contract_code.code
        for name, (data, _) in _read(client, keys)[0].items()
        if data.contract_code and hashlib.sha256(data.contract_code.code).hexdigest() == name
    }


def _data_key(owner: xdr.SCAddress, key: xdr.SCVal) -> xdr.LedgerKey:
    data = xdr.LedgerKeyContractData(owner, key, xdr.ContractDataDurability.PERSISTENT)
    return xdr.LedgerKey(xdr.LedgerEntryType.CONTRACT_DATA, contract_data=data)


def _read(
    client: RpcClient, keys: Mapping[str, xdr.LedgerKey]
) -> tuple[dict[str, tuple[xdr.LedgerEntryData, int]], int]:
    """Fetches up to MAX_KEYS named entries.

    Returns each one that exists with the ledger of its last change, and the server's latest ledger. The server leaves
    out what is missing, so entries are matched by key.
    """
    if not keys:
        return {}, 0
    names = {key.to_xdr_bytes(): name for name, key in keys.items()}
    reply = client.call("getLedgerEntries", {"keys": [key.to_xdr() for key in keys.values()]}, _Reply)
    try:
        return {
            names[entry.key]: (xdr.LedgerEntryData.from_xdr_bytes(entry.xdr), entry.last_modified_ledger_seq)
            for entry in reply.entries or ()
            if entry.key in names
        }, reply.latest_ledger
    except (ValueError, EOFError, RecursionError) as error:
        raise RpcError(f"getLedgerEntries gave an entry that cannot be read: {error!r}") from None
