"""`verify` finds each kind of damage, and a repair leaves what a clean load does."""

import pytest

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ChainError
from lumen_etl.pipeline.verify.verifier import Verifier
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.testing import Chain, DevRpc, write_lake
from lumen_etl.testing.economy import USDC, simulated_transactions
from lumen_etl.testing.showcase import DEPLOYED_AT, Showcase
from tests.support import feeds

FIRST, LAST = DEPLOYED_AT, DEPLOYED_AT + 19
BAD = FIRST + 7


@pytest.fixture(scope="module")
def loaded(new_site):
    site, chain, contracts = new_site(), Chain(FIRST), Showcase()
    for ledger in range(FIRST, LAST + 1):
        chain.close(*simulated_transactions(ledger), *contracts.transactions(ledger))
    site.options |= {"partition_ledgers": 1000}
    site.load(lake := write_lake(chain, site.folder / "lake"), FIRST, LAST)
    return site, lake, site.dump()


def findings(site, lake=None, *, repair=False, **options):
    with site.pipeline(lake_url=lake and str(lake), **options) as pipeline:
        pipeline.prepare_database()
        verifier, bad = Verifier(pipeline, against_chain=bool(lake or options)), {}
        for segment in verifier.segments(ALL_LEDGERS):
            found = verifier.check(segment)
            bad |= {name: bad.get(name, Ranges()) | ledgers for name, ledgers in found.by_table}
            if repair:
                verifier.repair(found)
        return bad


@pytest.mark.parametrize(
    ("table", "damage"),
    [
        ("events", "update {} set decoded_value = '1' where ledger = {} returning ledger"),
        ("events", "update {} set topics = null where ledger = {} returning ledger"),
        ("events", "delete from {} where ledger = {} returning ledger"),
        ("storage_changes", "update {} set value = 'x' where ledger = {} returning ledger"),
        ("transfers", "update {} set amount = amount + 1 where ledger = {} returning ledger"),
        ("transfers", "update {} set position = position + 100 where ledger = {} returning ledger"),
        ("swaps", "delete from {0} where ledger = (select max(ledger) from {0}) returning ledger"),
        ("balances", "update {} set amount = -1 returning ledger"),
        ("contract_state_latest", "delete from {} returning ledger"),
    ],
)
def test_damage_is_named_and_repaired(loaded, table, damage):
    site, lake, whole = loaded
    generation = site.value("select coalesce(max(id), 0) from lumen.rewinds")
    damaged = Ranges.of(row["ledger"] for row in site.query(damage.format(f"lumen_rows.{table}", BAD)))
    assert damaged
    assert not damaged - findings(site)[table]
    assert findings(site, lake, repair=True) == {table: damaged}
    assert site.dump() == whole
    rewound = site.query("select table_name, ledger from lumen.rewinds where id > %s", generation)
    is_in_the_feed = table not in site.catalog.latests
    assert rewound == [{"table_name": table, "ledger": next(iter(damaged)).first}] * is_in_the_feed


def test_rows_that_agree_with_their_digests_and_not_with_the_chain(site, moves_lake, changed_lake, tmp_path):
    feeds.lean(site).load(moves_lake, 2, feeds.LAST)
    assert findings(site) == findings(site, moves_lake) == {}
    with pytest.raises(ChainError, match="another chain"):
        findings(site, feeds.lake_of(tmp_path, genesis_time=1))
    assert findings(site, changed_lake, repair=True) == {"events": Ranges.of([27, 31, 45])}
    assert feeds.as_moves(site.rows("transfers")) == feeds.moves(changed=(27, 31, 45))


def test_partial_coverage_is_not_damage(site, chain, lake):
    with DevRpc(chain) as rpc:
        site.load(None, 2, 15, contracts=[USDC], rpc_url=rpc.url)
    site.load(lake, 10, 25, contracts=[USDC])
    site.load(lake, 22, 30, tables=["events"])
    assert findings(site, lake) == {}
    with DevRpc(chain, retention=75) as rpc, site.pipeline(rpc_url=rpc.url) as pipeline:
        pipeline.connect()
        found = Verifier(pipeline, against_chain=True).check(Span(20, 39))
    assert (found.by_table, found.unsourced) == ([], Ranges([(20, 24)]))


def test_the_command(loaded):
    site, lake, whole = loaded
    site.query("update lumen_rows.contract_state set storage = '1' where ledger = %s", FIRST)
    site.query("update lumen_rows.events set event_name = 'damaged' where ledger = %s", BAD)
    output = site.command("verify", status=1)
    assert f"events: bad in ledgers {BAD}\n" in output
    assert f"contract_state: bad in ledgers {FIRST}\n" in output
    assert "agree with their digests and the chain" in site.command("verify", "--lake", lake, "--repair")
    assert site.dump() == whole
