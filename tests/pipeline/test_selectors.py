"""`--factory` and `--wasm`, against loads that name the same contracts one by one."""

import json
import warnings
from functools import cache

import pytest
from stellar_sdk import xdr

import lumen_etl
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.cli.status.groups import describe_groups
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration.contents import PartitionContents
from lumen_etl.store.coverage.members import expand
from lumen_etl.store.coverage.notices import hole_advice
from lumen_etl.store.coverage.records import read_coverage, record_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import read_table_statuses
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.pruning import prune
from lumen_etl.store.schema.tables import EVENTS
from lumen_etl.testing import Chain, DevRpc, contract, event, instance, write, write_archive, write_lake
from lumen_etl.testing.actions import sc_address
from lumen_etl.testing.economy import USDC
from tests.pipeline.test_follower import catch_up, following
from tests.support import oracle
from tests.support.dagster_states import partitions_in_state
from tests.support.extracts import extract, served
from tests.support.selectors import (
    ADOPTER,
    CHILDREN,
    FACTORY,
    LAST,
    OTHER_CODE,
    POOL_CODE,
    POOLS,
    QUIET,
    RUN_POOL_CODE,
    STRANGER,
    WASM_CONTRACTS,
    activity,
    deployment,
    factory_chain,
    load,
    members,
    swap,
)

BY_FACTORY, BY_HASH, BY_ANY = {"factory_ids": FACTORY}, {"wasm_hashes": POOL_CODE.hex()}, {"wasm_hashes": "any"}
BACKWARDS, MIXED = [(40, LAST), (20, 39), (2, 19)], [(20, 39), (2, 19), (40, LAST)]


@pytest.fixture(scope="module")
def chain():
    return factory_chain()


@pytest.fixture(scope="module")
def lake(chain, tmp_path_factory):
    return str(write_lake(chain, tmp_path_factory.mktemp("lake")))


@pytest.fixture(scope="module")
def named(new_site, lake):
    """Returns the tables of a load that names these contracts."""

    @cache
    def tables(*contracts):
        (site := new_site()).load(lake, 2, LAST, contracts=contracts)
        return site.dump()

    return lambda contracts: tables(*sorted(contracts))


def is_complete(api, table, one):
    reply = api.get(f"/tables/{table}", params={"contract_id": one} if one else {}).raise_for_status()
    return json.loads(reply.headers["x-lumen-complete"])


def gaps(site):
    return site.table_status("events").gaps | site.table_status("swaps").gaps


@pytest.mark.parametrize(
    ("choice", "expected", "order"),
    [
        (BY_FACTORY, CHILDREN, BACKWARDS),
        (BY_HASH, RUN_POOL_CODE, MIXED),
        (BY_ANY, WASM_CONTRACTS, [(2, LAST)]),
        (BY_FACTORY | BY_HASH | {"contract_ids": QUIET}, WASM_CONTRACTS, MIXED),
    ],
)
def test_any_order_gives_what_naming_the_contracts_gives(site, chain, lake, named, choice, expected, order):
    load(site, *order, lake_url=lake, **choice)
    assert members(site) | {choice.get("contract_ids", POOLS[5])} == expected
    assert site.rows("events") == [row for row in oracle.of_chain(chain) if row["contract_id"] in expected]
    assert {row["contract_id"] for row in site.rows("swaps")} >= set(POOLS.values())
    assert site.dump() == named(expected)
    assert not gaps(site)
    assert site.value("select count(*) from lumen.coverage where table_name = 'events'") == len(choice)


def test_a_pool_from_an_older_range_is_a_gap_until_the_backfill_fills_it(site, lake, named):
    output = site.command("backfill", "--from", 40, "--to", LAST, "--lake", lake, "--factory", FACTORY)
    assert f"--factory {FACTORY}: 2 contracts" in output
    assert "deployed in ledgers 2-39 may be missing" in output

    load(site, (20, 39), lake_url=lake, fills_gaps=False, **BY_FACTORY)
    assert gaps(site) == Ranges([(40, LAST)])
    assert f"--from 40 --to {LAST} --factory {FACTORY}`" in " ".join(site.command("status").split())
    assert f"--from 40 --to {LAST} --factory {FACTORY}`" in site.command("rebuild", "nft_events")
    with site.api() as api:
        assert [is_complete(api, "swaps", one) for one in (POOLS[47], POOLS[25], STRANGER)] == [True, False, False]
        page = api.get(f"/v1/tables/swaps/rows?contract_id={POOLS[25]}").json()
        assert (page["hole"], page["hole_reason"]) == ({"from_ledger": 40, "to_ledger": LAST}, "filling")

    output = site.command("backfill", "--from", 2, "--to", 19, "--lake", lake, "--factory", FACTORY)
    assert f"Reading ledgers 20-{LAST} again" in output
    assert "may be missing" not in output
    assert site.dump() == named(CHILDREN)
    status = json.loads(site.command("status", "--json"))
    assert status["selectors"] == {f"factory:{FACTORY}": {"contracts": sorted(CHILDREN), "unsearched": []}}
    assert (status["followed_contracts"], status["attention"]) == ([f"factory:{FACTORY}"], [])

    site.command("verify", "--lake", lake)
    site.command("rebuild", "--force")
    assert site.dump() == named(CHILDREN)
    assert not gaps(site)


def test_a_backfill_of_another_table_fills_the_gaps_that_its_new_members_make(site, lake, named):
    load(site, (40, LAST), lake_url=lake, tables="swaps,calls", **BY_FACTORY)
    backfill = "backfill", "--from", 2, "--to", 29, "--lake", lake, "--factory", FACTORY, "--table"
    assert "there is no table event;" in site.command(*backfill, "event", status=1)
    assert members(site) == {FACTORY, POOLS[47]}  # The name was refused before the survey.

    site.command(*backfill, "transfers")
    for name in ("swaps", "calls"):
        assert sorted(site.rows(name), key=repr) == [row for row in named(CHILDREN)[name] if row["ledger"] >= 40]
    assert site.rows("events") == partitions_in_state(site, "events", "MATERIALIZED") == []
    with connect(site.url) as connection:
        described = " ".join(describe_groups(read_table_statuses(connection)))
    assert f"2-29, 40-{LAST} (not indexed, because --table" in described
    assert "30-39" not in described  # Those were never read, with or without state.

    load(site, (2, 29), lake_url=lake, tables="swaps", **BY_FACTORY)
    (advice,) = hole_advice([site.table_status("swaps")])
    assert f"`lumen-etl backfill --from 30 --to 39 --factory {FACTORY} --table swaps`" in advice


def test_an_extract_gives_the_deployments_before_the_range(site, lake, tmp_path):
    with served(extract(lake, tmp_path, 2, LAST)) as (url, _):
        load(site, (50, LAST), extract_url=url, tables="swaps", **BY_FACTORY)
    assert members(site) == CHILDREN
    assert {row["contract_id"] for row in site.rows("swaps")} == set(POOLS.values())
    assert not site.rows("events")
    for source, pools in ((tmp_path, set(POOLS.values())), (lake, set())):
        with warnings.catch_warnings(record=True, action="always") as caught:
            batches = lumen_etl.read(source, 50, LAST, tables="swaps", factories=FACTORY)
        assert any("may lack contracts deployed in ledgers 2-49" in str(one.message) for one in caught) == (not pools)
        assert {pool for batch in batches for pool in batch["swaps"]["contract_id"]} == pools


def test_a_pool_created_live_is_followed_from_its_first_ledger(site, named):
    chain = factory_chain(44)
    # Events do not show deployments, so the follower reads whole ledgers whatever RPC_METHOD says.
    with DevRpc(chain) as rpc, following(site, rpc, "events", **BY_FACTORY):
        catch_up(site, chain)
        while chain.latest < 48:
            chain.close(*activity(chain.latest + 1))
            catch_up(site, chain)
            assert not gaps(site)
        while chain.latest < LAST:
            chain.close(*activity(chain.latest + 1))
        catch_up(site, chain)
    assert site.rows("swaps") == sorted(named(CHILDREN)["swaps"], key=lambda row: row["event_id"])
    assert site.table_status("swaps").states_of(POOLS[47]).held == Ranges([(2, LAST)])
    assert site.value("select count(*) from lumen.rewinds where table_name = 'events'") == 0


def test_the_follower_asks_for_code_and_fills_in_behind_an_upgrade(site):
    chain = factory_chain(42)
    with DevRpc(chain) as rpc, following(site, rpc, start_ledger=40, **BY_HASH):
        catch_up(site, chain)
        assert members(site) == {POOLS[25], STRANGER}  # No ledger that was read shows their code.
        while chain.latest < 45:
            chain.close(*activity(chain.latest + 1))
            catch_up(site, chain)
    assert [row["ledger"] for row in site.rows("events") if row["event_name"] == "tick"] == list(range(40, 46))
    assert not gaps(site)


def test_under_any_a_classic_token_is_not_indexed(site, lake):
    load(site, (2, 39), lake_url=lake, wasm_hashes="ANY")
    assert "2-39 (5 WASM contracts; from lake)" in site.command("status")
    with site.api() as api:
        assert [is_complete(api, "transfers", one) for one in (POOLS[25], USDC, QUIET, None)] == [
            True,
            False,
            False,
            False,
        ]
        pool, token = (api.get(f"/v1/tables/transfers/rows?contract_id={one}").json() for one in (POOLS[25], USDC))
        assert (pool["hole_reason"], token["hole_reason"]) == (None, "unrequested")
        events = next(table for table in api.get("/v1/tables").json()["tables"] if table["name"] == "events")
        assert [entry["contract_id"] for entry in events["coverage"]] == ["wasm:any#5"]
    with connect(site.url) as connection:
        assert PartitionContents.read(connection, EVENTS, Span(20, 39)).summary == "ledgers 20-39 for 5 WASM contracts"
    covers = "select bool_or(lumen.covers(contract_id, %s)) from lumen.coverage where table_name = 'transfers'"
    assert (site.value(covers, ADOPTER), site.value(covers, USDC)) == (True, False)


def test_a_reference_counts_as_the_code_that_it_points_to(site, tmp_path):
    owner, user, tag = contract("owner"), contract("user"), xdr.SCString(b"v")
    reference = xdr.ContractExecutable(
        xdr.ContractExecutableType(2), external_ref=xdr.ContractExecutableExternalRef(sc_address(owner), tag)
    )
    chain = Chain()
    chain.close(instance(user, reference, created=True), event(user, ["early"]))
    chain.close(write(owner, xdr.SCVal(xdr.SCValType.SCV_EXECUTABLE_TAG, executable_tag=tag), POOL_CODE))
    load(site, (2, 2), (3, 3), lake_url=str(write_lake(chain, tmp_path)), **BY_HASH)
    assert (members(site), [row["event_name"] for row in site.rows("events")]) == ({user}, ["early"])


def test_a_hash_that_nothing_runs_stores_nothing(site, lake):
    load(site, (2, 19), lake_url=lake, wasm_hashes="ff" * 32)
    assert (site.rows("events"), site.rows("transactions"), gaps(site)) == ([], [], Ranges())


def test_a_write_that_began_before_a_pool_was_found_does_not_cover_it(site, lake):
    load(site, (2, 19), lake_url=lake, **BY_FACTORY)
    with connect(site.url) as connection:
        before = expand(connection, [f"factory:{FACTORY}"])
        load(site, (20, 39), lake_url=lake, **BY_FACTORY)
        record_coverage(connection, "late", Scope(Span(2, 39), before), "1", "lake")
        coverage = read_coverage(connection, "late")
    assert coverage.stored_for(POOLS[25]) == Ranges([(2, 24)])
    assert coverage.stored_for(POOLS[5]) == Ranges([(2, 39)])


def test_retention_keeps_the_gap_of_a_pool_that_was_found_late(site, lake):
    load(site, (40, LAST), (20, 39), lake_url=lake, fills_gaps=False, **BY_FACTORY)
    with connect(site.url) as connection:
        prune(connection, 50, 20)
    assert gaps(site) == Ranges([(40, LAST)])
    load(site, lake_url=lake, **BY_FACTORY)
    assert not gaps(site)


def test_a_snapshot_finds_the_contracts_that_were_deployed_before_it(site, tmp_path):
    chain, pool = Chain(archive=True), POOLS[5]
    chain.close(instance(FACTORY, OTHER_CODE, created=True), instance(USDC, None, created=True))
    chain.close(instance(pool, OTHER_CODE, created=True), write(FACTORY, ["Pair", USDC], pool, created=True))
    chain.close(instance(STRANGER, POOL_CODE, created=True), instance(QUIET, OTHER_CODE, created=True))
    chain.close(*(write(one, "key", 1, created=True) for one in (pool, STRANGER, QUIET, USDC)))
    chain.close_empty(63 - chain.latest)
    write_archive(chain, tmp_path)
    command = "snapshot", "--archive", tmp_path, "--factory", FACTORY, "--wasm", POOL_CODE.hex(), "--if-missing"
    site.command(*command)
    assert (
        members(site) == {row["contract_id"] for row in site.rows("contract_data_latest")} == {FACTORY, pool, STRANGER}
    )
    assert site.value("select searched::text from lumen.selectors where name like 'wasm:%%'") == "{[2,64)}"
    assert "a snapshot already" in site.command(*command)


def test_ten_thousand_children(site):
    children, chain = [contract(f"child {number}") for number in range(10_000)], Chain()
    for start in range(0, len(children), 2_500):
        chain.close(*(deployment(*children[first : first + 100]) for first in range(start, start + 2_500, 100)))
    with DevRpc(chain) as rpc:
        site.command("backfill", "--from", 2, "--to", 5, "--rpc", rpc.url, "--factory", FACTORY)
        with following(site, rpc, **BY_FACTORY):
            chain.close(swap(children[-1], 1), swap(STRANGER, 2), deployment(POOLS[5]), swap(POOLS[5], 3))
            catch_up(site, chain)
    assert members(site) == {FACTORY, POOLS[5], *children}
    assert [row["contract_id"] for row in site.rows("swaps")] == [children[-1], POOLS[5]]
    assert site.value("select count(*) from lumen.coverage where table_name = 'events'") == 1
    with site.api() as api:
        assert [is_complete(api, "swaps", one) for one in (children[17], STRANGER)] == [True, False]
    assert "and 9,999 more" in site.command("status")


@pytest.mark.parametrize(
    ("choice", "problem"), [({"wasm": "abc"}, "neither `any` nor a WASM hash"), ({"factories": "C1"}, "FACTORY_IDS")]
)
def test_a_wrong_selector_is_refused(lake, choice, problem):
    with pytest.raises(ConfigError, match=problem):
        lumen_etl.read(lake, 2, 3, **choice)
