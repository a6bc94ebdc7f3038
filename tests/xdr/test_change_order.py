"""Storage changes get the same ids from every node, though each lists them in an order of its own."""

import random

import pytest
from stellar_sdk import xdr

from lumen_etl.pipeline.batch import Batch
from lumen_etl.testing import Chain, contract, event, evict, remove, transaction, write
from lumen_etl.xdr.scan import Scanner
from tests.support import oracle

CONTRACTS = [contract(name) for name in "xyz"]
KEYS = ["a", "b", "a longer key", ["Balance", 1], ["Balance", 2], ["Balance"], None, -1]
COLUMNS = ["contract_id", "durability", "key", "change_type", "value"]


def listed(seed, keys=KEYS):
    """The same changes in the order of the node `seed`. Some entries are restored, and then updated or removed."""
    entries = []
    for owner in CONTRACTS:
        for number, key in enumerate(keys):
            restored = [write(owner, key, 0, restored=True)] * (number % 2)
            entries.append([*restored, write(owner, key, number) if number % 3 else remove(owner, key)])
            entries.append([write(owner, key, -number, temporary=True)])
    random.Random(seed).shuffle(entries)
    return [change for entry in entries for change in entry]


def ledger_of(seed, *, around=False):
    """With `around`, entries also change before and after a transaction's operation."""
    evicted = [evict(owner, key) for owner in CONTRACTS for key in KEYS]
    random.Random(seed).shuffle(evicted)
    first, chain = transaction(*listed(seed), event(CONTRACTS[0], ["done"])), Chain()
    if around:
        first.meta.v4.tx_changes_before = xdr.LedgerEntryChanges(listed(seed + 1))
        first.meta.v4.tx_changes_after = xdr.LedgerEntryChanges(listed(seed + 2))
    meta = xdr.LedgerCloseMeta.from_xdr_bytes(chain.meta(chain.close(first, transaction(*listed(seed + 3)), *evicted)))
    upgrade = xdr.LedgerUpgrade(xdr.LedgerUpgradeType.LEDGER_UPGRADE_BASE_FEE, new_base_fee=xdr.Uint32(1))
    meta.v2.upgrades_processing = [xdr.UpgradeEntryMeta(upgrade, xdr.LedgerEntryChanges(listed(seed + 4)))]
    return meta.to_xdr_bytes()


def scanned(meta, contracts=()):
    return Batch.of([Scanner(contracts).scan_one(meta)]).changes.filter("wanted")


def expected(meta):
    return [tuple(row[name] for name in COLUMNS) for row in oracle.changes(oracle.body(meta))]


def test_changes_are_in_the_order_of_their_entries():
    assert scanned(meta := ledger_of(1)).select(COLUMNS).rows() == expected(meta)


@pytest.mark.parametrize("contracts", [[], CONTRACTS[:1], CONTRACTS[1:]])
def test_ids_depend_on_neither_the_node_nor_the_filter(contracts):
    whole = [
        row for row in scanned(ledger_of(0, around=True)).to_dicts() if row["contract_id"] in (contracts or CONTRACTS)
    ]
    assert len({row["position"] for row in whole}) == len(whole)
    for node in (10, 20, 30):
        assert scanned(ledger_of(node, around=True), contracts).to_dicts() == whole


def test_an_operation_with_thousands_of_changes():
    chain = Chain()
    meta = chain.meta(chain.close(transaction(*listed(1, range(400)))))
    assert scanned(meta).select(COLUMNS).rows() == expected(meta)
