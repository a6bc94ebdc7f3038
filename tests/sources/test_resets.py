"""Testnet: finding the public lake of its current chain, and noticing a reset long after it happened."""

import pytest

from lumen_etl.chain import networks
from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import ChainError
from lumen_etl.testing import DevRpc, write_lake
from tests.pipeline.test_follower import both_methods, catch_up, following
from tests.support import oracle
from tests.support.harness import simulated_chain

TESTNET, DAY = Network.named("testnet"), 86_400


@pytest.fixture(autouse=True)
def public_lake(tmp_path, monkeypatch):
    """A local folder stands in for the bucket."""
    monkeypatch.setitem(networks.PUBLIC_LAKES, "testnet", str(tmp_path))
    return tmp_path


def born_on_day(day, ledgers=60, network=TESTNET):
    return simulated_chain(ledgers, network=network, genesis_time=1_800_000_000 + day * DAY)


def test_old_testnet_ledgers_come_from_the_public_lake_of_the_servers_chain(site, public_lake):
    current = born_on_day(90)
    for name, chain in {"2027-01-15": born_on_day(0), "2027-04-15": current, "2027-07-15": born_on_day(180)}.items():
        write_lake(chain, public_lake / name)
    with DevRpc(current, retention=20) as rpc:
        site.load(None, 30, 50, rpc_url=rpc.url)
    assert site.rows("events") == oracle.of_chain(current, first=30, last=50)


def test_the_lake_of_an_earlier_testnet_is_not_used(site, public_lake):
    write_lake(born_on_day(0), public_lake / "2027-01-15")
    with DevRpc(born_on_day(90), retention=20) as rpc:
        site.load(None, 30, 50, rpc_url=rpc.url)
    assert site.table_status("events").gaps == Ranges([(30, 41)])


def follow(site, chain, method, **options):
    with DevRpc(chain, retention=20) as rpc, following(site, rpc, method, start_ledger=0, **options):
        catch_up(site, chain)


@both_methods
@pytest.mark.parametrize("evidence", ["lake", "close times"])
def test_a_reset_is_noticed_after_retention_has_passed_every_stored_ledger(site, tmp_path, method, evidence):
    network = TESTNET if evidence == "close times" else Network("a private network")
    follow(site, born_on_day(0, 10, network), method)
    before, reborn = site.rows("events"), born_on_day(90, network=network)
    options = {"lake_url": str(write_lake(reborn, tmp_path / "own"))} if evidence == "lake" else {}
    with pytest.raises(ChainError, match="lumen-etl reset --yes"):
        follow(site, reborn, method, **options)
    assert site.rows("events") == before


@pytest.mark.parametrize("has_lake", [False, True])
def test_a_long_absence_is_not_taken_for_a_reset(site, public_lake, has_lake):
    """With a lake for proof, even a network that closed one ledger a day is the same chain."""
    options = {"network": TESTNET, "interval": DAY if has_lake else 5}
    follow(site, simulated_chain(10, **options), "ledgers")
    later = simulated_chain(60, **options)
    if has_lake:
        write_lake(later, public_lake / "2027-01-15")
    follow(site, later, "ledgers")
    assert site.table_status("events").gaps == Ranges([] if has_lake else [(12, 41)])
