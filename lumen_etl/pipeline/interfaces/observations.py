"""Finds what a batch shows of contracts' code."""

from collections import defaultdict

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


def observations_in(batch: Batch) -> dict[str, list[Observation]]:
    # For each operation: the code before it if that is shown, the code after it, and an upgrade's place in it.
    operations: dict[tuple[str, int], tuple[str | None, str, int | None]] = {}
    writes = batch.changes.filter("wanted", pl.col("value").is_not_null())
    instances = writes.filter(key().is_instance_key())
    for (contract, ledger, position, kind), xdr in zip(
        instances.select("contract_id", "ledger", "position", "change_type").iter_rows(),
        navigate.instance_executable(instances["value"]),
        strict=True,
    ):
        if xdr:
            executable = timeline.executable_of(xdr)
            operations[contract, moment_of(ledger, position)] = (
                executable if kind == "created" else None,
                executable,
                None,
            )

    if len(tagged := writes.filter(pl.col("key").bin.starts_with(tags.EXECUTABLE_TAG.to_bytes(4)))):
        columns = "contract_id", "ledger", "position", "key", value().bytes()
        for owner, ledger, position, tag, held in tagged.select(columns).iter_rows():
            subject = timeline.reference(_CONTRACT_ADDRESS + key_bytes(owner) + tag[4:])
            operations[subject, moment_of(ledger, position)] = None, _wasm(held), None

    if len(upgrades := batch.events.filter("wanted", event_type="system", event_name="executable_update")):
        places = upgrades.select("contract_id", "ledger", "position").iter_rows()
        for (contract, ledger, position), old, new in zip(
            places, _named(upgrades, topic(1)), _named(upgrades, topic(2)), strict=True
        ):
            before, _, earlier = operations.get(place := (contract, moment_of(ledger, position)), (None, "", None))
            operations[place] = old if earlier is None else before, new, position & LAST_INDEX

    found = defaultdict(list)
    for (subject, moment), (before, after, index) in operations.items():
        if before is not None:
            found[subject].append(Observation(moment, moment, before))
        found[subject].append(Observation(moment + 1, moment + 1, after, index))
    return {
        subject: timeline.merge_observations(own, Ranges([batch.span])) for subject, own in found.items() if subject
    }


def _wasm(wasm_hash: bytes | None) -> str:
    return wasm_hash.hex() if wasm_hash and len(wasm_hash) == 32 else timeline.UNKNOWN


def _named(upgrades: pl.DataFrame, executable: Value) -> list[str]:
    """An upgrade event has each as `[Wasm, hash]`, `[StellarAsset]` or `[ExternalRef, {owner, tag}]`."""
    detail = executable.item(1)
    parts = upgrades.select(
        kind=executable.item(0).symbol(),
        hash=detail.bytes(),
        owner=detail.field("owner").raw,
        tag=detail.field("tag").raw,
    )
    return [
        timeline.reference(owner[4:] + tag[4:])
        if kind == "ExternalRef" and owner and tag
        else timeline.ASSET
        if kind == "StellarAsset"
        else _wasm(wasm_hash)
        for kind, wasm_hash, owner, tag in parts.iter_rows()
    ]
