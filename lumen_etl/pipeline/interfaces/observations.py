"""Finds the observations in a batch of ledgers. An observation is a place where a contract's code was seen.

An executable is a string that names some code: a WASM hash, the built-in asset contract, or a reference. A reference
stands for whatever WASM hash another contract's storage entry holds (CAP-85). The subject of an observation is a
contract or a reference. A moment is a number for the start of an operation, which grows in chain order.
"""

from collections import defaultdict
from typing import NamedTuple

import polars as pl

from lumen_etl.chain.addresses import key_bytes
from lumen_etl.chain.positions import LAST_INDEX
from lumen_etl.chain.ranges import Ranges
from lumen_etl.contracts import timeline
from lumen_etl.contracts.timeline import Observation, moment_of
from lumen_etl.pipeline.batch import Batch
from lumen_etl.plugin.values import Value, key, topic, value
from lumen_etl.xdr import navigate, tags

_CONTRACT_ADDRESS = (1).to_bytes(4)


class _CodeChange(NamedTuple):
    """What one operation shows of one subject's executable."""

    before: str | None
    """The executable before the operation, or None if the ledger does not show it."""
    after: str
    upgrade_index: int | None
    """The index in the operation of the last upgrade event, or None if there was no upgrade."""


_CodeChanges = dict[tuple[str, int], _CodeChange]
"""The keys are a subject and the moment of an operation."""


def observations_in(batch: Batch) -> dict[str, list[Observation]]:
    """Returns each subject's observations in the batch, in order, with neighbours of the same code merged."""
    writes = batch.changes.filter("wanted", pl.col("value").is_not_null())
    changes = _instance_writes(writes) | reference_writes(writes)
    _add_upgrades(batch.events, changes)

    found = defaultdict(list)
    for (subject, moment), (before, after, upgrade_index) in changes.items():
        if before is not None:
            found[subject].append(Observation(moment, moment, before))
        found[subject].append(Observation(moment + 1, moment + 1, after, upgrade_index))
    ledgers = Ranges([batch.span])
    return {subject: timeline.merge_observations(seen, ledgers) for subject, seen in found.items() if subject}


def _instance_writes(writes: pl.DataFrame) -> _CodeChanges:
    """Returns the executables in the writes to contract instances. A new contract has its code from that operation."""
    changes = {}
    instances = writes.filter(key().is_instance_key())
    for (contract, ledger, position, change_type), xdr in zip(
        instances.select("contract_id", "ledger", "position", "change_type").iter_rows(),
        navigate.instance_executable(instances["value"]),
        strict=True,
    ):
        if xdr:
            executable = timeline.executable_of(xdr)
            before = executable if change_type == "created" else None
            changes[contract, moment_of(ledger, position)] = _CodeChange(before, executable, None)
    return changes


def reference_writes(writes: pl.DataFrame) -> _CodeChanges:
    """Returns the WASM hashes in the writes to the storage entries that references point at."""
    changes = {}
    if len(tagged := writes.filter(pl.col("key").bin.starts_with(tags.EXECUTABLE_TAG.to_bytes(4)))):
        columns = "contract_id", "ledger", "position", "key", value().bytes()
        for owner, ledger, position, tag, wasm_hash in tagged.select(columns).iter_rows():
            subject = timeline.reference(_CONTRACT_ADDRESS + key_bytes(owner) + tag[4:])
            changes[subject, moment_of(ledger, position)] = _CodeChange(None, _wasm_executable(wasm_hash), None)
    return changes


def _add_upgrades(events: pl.DataFrame, changes: _CodeChanges) -> None:
    """Adds the upgrade events to `changes`, in place of what the same operations' writes showed.

    If one operation upgrades a contract several times, the first old code and the last new code are kept.
    """
    upgrades = events.filter("wanted", event_type="system", event_name="executable_update")
    if upgrades.is_empty():
        return
    places = upgrades.select("contract_id", "ledger", "position").iter_rows()
    for (contract, ledger, position), old, new in zip(
        places, _executables_in(upgrades, topic(1)), _executables_in(upgrades, topic(2)), strict=True
    ):
        place = contract, moment_of(ledger, position)
        earlier = changes.get(place)
        before = earlier.before if earlier and earlier.upgrade_index is not None else old
        changes[place] = _CodeChange(before, new, position & LAST_INDEX)


def _wasm_executable(wasm_hash: bytes | None) -> str:
    """Returns the executable for a WASM hash, or the unknown executable if the value is not a hash."""
    return wasm_hash.hex() if wasm_hash and len(wasm_hash) == 32 else timeline.UNKNOWN


def _executables_in(upgrades: pl.DataFrame, executable_topic: Value) -> list[str]:
    """Returns the executable that one topic names in each upgrade event.

    The topic is `[Wasm, hash]`, `[StellarAsset]` or `[ExternalRef, {owner, tag}]`.
    """
    detail = executable_topic.item(1)
    parts = upgrades.select(
        kind=executable_topic.item(0).symbol(),
        hash=detail.bytes(),
        owner=detail.field("owner").raw,
        tag=detail.field("tag").raw,
    )
    executables = []
    for kind, wasm_hash, owner, tag in parts.iter_rows():
        if kind == "ExternalRef" and owner and tag:
            executables.append(timeline.reference(owner[4:] + tag[4:]))  # Each value starts with a 4-byte type tag.
        elif kind == "StellarAsset":
            executables.append(timeline.ASSET)
        else:
            executables.append(_wasm_executable(wasm_hash))
    return executables
