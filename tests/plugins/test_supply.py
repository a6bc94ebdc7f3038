"""A token's holders and supply: exact after every kind of write, and null wherever they could be partial."""

import random

import pytest
from stellar_sdk import scval

from lumen_etl.store.postgres.database import connect
from lumen_etl.store.schema import latest_indexes
from lumen_etl.testing import Chain, account, contract, instance, remove, write, write_archive, write_lake
from tests.support.snapshots import take_snapshot

COIN, ODD, HOLDERS = contract("coin"), contract("odd"), [account(f"holder {n}") for n in range(12)]
METADATA = {"METADATA": {"decimal": scval.to_uint32(2), "name": scval.to_string("C"), "symbol": scval.to_string("C")}}
LAST = 79


def history(seed):
    """Returns a chain of ledgers 2 to 79, and the figures of COIN at its end."""
    rng, chain, balances = random.Random(seed), Chain(archive=True), {}
    chain.close(*(instance(token, b"\1" * 32, METADATA, created=True) for token in (COIN, ODD)))
    while chain.latest < LAST:
        holder = rng.choice(HOLDERS)
        if holder in balances and rng.random() < 0.2:
            del balances[holder]
            chain.close(remove(COIN, ["Balance", holder]))
        else:
            amount = rng.choice([0, 2**127 - 1, rng.randrange(1000)])
            chain.close(write(COIN, ["Balance", holder], amount, created=holder not in balances))
            balances[holder] = amount
    return chain, (sum(map(bool, balances.values())), str(sum(balances.values())))


@pytest.fixture(scope="module")
def coin(tmp_path_factory):
    chain, expected = history(1)
    assert int(expected[1]) > 2**127
    return chain, write_lake(chain, tmp_path_factory.mktemp("lake")), expected


def figures(api, token=COIN):
    found = api.get(f"/tokens/{token}").raise_for_status().json()
    assert all((found[name] is None) == (name in found["unknown"]) for name in ("holders", "supply", "total_balance"))
    return (found["holders"], found["supply"]) if found["supply"] else found["unknown"]["supply"]


def test_from_the_contracts_creation(site, coin):
    _, lake, expected = coin
    site.load(lake, 60, LAST, contracts=[COIN, ODD])
    site.load(lake, 2, 30, contracts=[COIN, ODD])
    with site.api() as api:
        assert "not indexed" in figures(api)
        site.load(lake, 31, 59, contracts=[COIN, ODD])
        assert figures(api) == expected
        assert "no balance under a storage key" in figures(api, ODD)

        # An upgraded database has rows from before the totals. A crash can leave the totals partly counted.
        site.query("delete from lumen.contract_totals where contract_id = '*'")
        site.query("update lumen.contract_totals set total = 5")
        assert "not been counted" in figures(api)
        with connect(site.url) as connection:
            assert latest_indexes.has_work(connection)
            latest_indexes.build(connection)
            assert not latest_indexes.has_work(connection)
        assert figures(api) == expected

        site.query("delete from lumen_rows.balances where amount > 1000")
        kept = site.query("select count(*), sum(amount)::text from balances where amount > 0")[0]
        assert figures(api) == (kept["count"], kept["sum"])
        site.query("truncate lumen_rows.balances")
        assert site.query("select contract_id from lumen.contract_totals") == [{"contract_id": "*"}]


def test_from_a_snapshot(site, coin, tmp_path):
    chain, lake, expected = coin
    site.load(lake, 64, 70)
    before = site.value("select 'lumen_rows.balances'::regclass::oid")
    take_snapshot(site, write_archive(chain, tmp_path), network=chain.network.passphrase)
    assert site.value("select 'lumen_rows.balances'::regclass::oid") != before, "the triggers must not prevent a swap"
    site.load(lake, 71, LAST)
    with site.api() as api:
        assert figures(api) == expected
