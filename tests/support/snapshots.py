"""A chain whose state churns, and the means to compare a database that has a snapshot with one that has all history."""

import random

from stellar_sdk import scval

from lumen_etl.pipeline.snapshot.loader import load_snapshot
from lumen_etl.plugin import Amount, Text, key, latest, table, value
from lumen_etl.testing import (
    Chain,
    account,
    balance,
    contract,
    evict,
    instance,
    lifetime,
    remove,
    transaction,
    upload,
    wasm,
    wasm_hash,
    write,
)

TOKENS = [contract("gold"), contract("silver")]
HOLDERS = [account(f"holder {number}") for number in range(6)]
MODULES = [wasm("balance(id: Address) -> i128"), wasm("total() -> i128")]
CHECKPOINTS, LAST = (63, 127), 140

PROVENANCE = {"change_id", "event_id", "lifetime_change_id", "tx_hash", "ledger_closed_at", "change_type", "ledger"}
"""The columns in which a row from a snapshot can differ from the row of the change that it stands for."""
LATEST_TABLES = {
    "balances": "change_type <> 'removed'",
    "contract_data_latest": "change_type <> 'removed' and (change_type, durability) <> ('evicted', 'temporary')",
    "lifetimes": "change_type <> 'removed' and (change_type, durability) <> ('evicted', 'temporary')",
    "contract_state_latest": "true",
    "tokens": "true",
    "scores": "score is not null",
}
"""Each table with the condition that a row's key exists."""


@table(columns=[Text("player"), Amount("score")])
def score_changes(changes):
    """A user's table, which says nothing about snapshots or about how keys are deleted."""
    scores = changes.filter(key().item(0).symbol() == "Score", durability="temporary")
    return scores.with_columns(player=key().item(1).address(), score=value().i128())


scores = latest("scores", of=score_changes, key=["contract_id", "player"])


def churning_tokens(seed):
    """Returns a chain up to LAST whose few entries are created, changed, extended, removed, evicted and restored."""
    rng, chain, states = random.Random(seed), Chain(archive=True), {}

    def deploy(token, module, **flags):
        metadata = {"decimal": scval.to_uint32(7), "name": scval.to_string(token), "symbol": scval.to_string("T")}
        return instance(token, wasm_hash(module), {"METADATA": metadata, "Stamp": chain.latest}, **flags)

    chain.close(*map(upload, MODULES), *(deploy(token, MODULES[0], created=True) for token in TOKENS))
    while (ledger := chain.latest + 1) <= LAST:
        token, holder, temporary = place = rng.choice(TOKENS), rng.choice(HOLDERS), rng.random() < 0.3
        entry, flags = (token, ["Score" if temporary else "Balance", holder]), {"temporary": temporary}
        state, roll = states.get(place), rng.random()
        if state != "live":
            flags |= {"restored" if state else "created": True}
            action = transaction(write(*entry, ledger, **flags), lifetime(*entry, ledger + 20, **flags))
            states[place] = "live"
        elif roll < 0.25:
            action = write(*entry, ledger, **flags)
        elif roll < 0.5:
            action = lifetime(*entry, 1000 + ledger, **flags)
        elif roll < 0.75:
            action, states[place] = transaction(remove(*entry, **flags), lifetime(*entry, None, **flags)), None
        else:
            action, states[place] = evict(*entry, **flags), None if temporary else "archived"
        others = [balance(rng.choice(HOLDERS), ledger if rng.random() < 0.6 else None)] * (rng.random() < 0.2)
        others += [deploy(token, rng.choice(MODULES))] * (rng.random() < 0.02)
        chain.close(action, *others)
    return chain


def take_snapshot(site, archive, ledger=None, contracts=(), *, force=False, **options):
    with site.pipeline(history_archive_url=str(archive), **options) as pipeline:
        return load_snapshot(pipeline, ledger, frozenset(contracts), force=force)


def present_values(site, contracts=None):
    """Returns the existing keys and their values in each latest table, with whether each is archived."""
    found = {}
    for name, exists in LATEST_TABLES.items():
        rows = site.query(f"select * from {name} where {exists}")
        rows = [row for row in rows if contracts is None or row["contract_id"] in contracts]
        for row in rows:
            row["archived"] = row.get("change_type") == "evicted"
            if row["archived"]:
                row.pop("expiry_ledger", None)  # It is the ledger of the eviction, which a snapshot does not tell.
        left_out = {*PROVENANCE, "position", "created_at"}
        found[name] = sorted(({k: v for k, v in row.items() if k not in left_out} for row in rows), key=repr)
    return found


def whole_rows(site):
    """Returns every row of each latest table, with its provenance and including the rows of deleted keys."""
    return {name: sorted(site.rows(name), key=repr) for name in LATEST_TABLES}


def leftovers(site):
    """Returns the staged tables and the saved seeds that no published snapshot accounts for."""
    return site.query(
        """select relname::text from pg_class where relname like '%$-0%'
           union all select table_name from lumen.displaced_seeds
           where (table_name, snapshot_id) not in (select table_name, id from lumen.snapshots)"""
    )
