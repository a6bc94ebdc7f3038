"""The command and the asset: what they refuse, what a failure leaves behind, and which tables they seed."""

import shutil
from dataclasses import replace

import dagster as dg
import polars as pl
import pytest

from lumen_etl.cli.ports import unused_address
from lumen_etl.errors import ChainError, PluginError, SourceError
from lumen_etl.orchestration.names import NO_PREFIX
from lumen_etl.orchestration.snapshots import build_snapshot
from lumen_etl.plugin import Boolean, Text, key, latest, table
from lumen_etl.store.postgres.database import Lock, connect, lock_holders
from lumen_etl.store.retention.pruning import erase
from lumen_etl.store.snapshots.status import read_snapshot_status
from lumen_etl.testing import DevRpc, contract
from tests.support import archives
from tests.support.harness import wait_until
from tests.support.killing import run_until_killed
from tests.support.snapshots import (
    LAST,
    LATEST_TABLES,
    TOKENS,
    leftovers,
    present_values,
    score_changes,
    scores,
    take_snapshot,
)

BUILT_IN = [name for name in LATEST_TABLES if name != "scores"]
STEPS_BEFORE_PUBLISHING = [
    "staging:StagedSeeds.add",
    "staging:StagedSeeds.end_copy",
    "publication:Publication.prepare",
    "code:record_codes",
    "code:record_executables",
]
STEPS_OF_THE_LAST_TRANSACTION = ["replacing:Swap.finish", "publication:Publication._commit"]


def status_of(site):
    with connect(site.url) as connection:
        return read_snapshot_status(connection)


def is_untouched(site):
    return not (any(present_values(site).values()) or leftovers(site) or site.query("select from lumen.snapshots"))


def test_a_damaged_bucket_or_a_failing_plugin_publishes_nothing(world, tmp_path):
    @table(columns=[Text("note")])
    def broken(changes):
        raise ValueError("no such luck")

    given = world()
    site = given.empty_site(score_changes, scores, broken, latest("notes", of=broken, key="contract_id"))
    with pytest.raises(PluginError, match=r"snapshot was not loaded.*no such luck"):
        take_snapshot(site, given.archive)
    bucket = archives.bucket_paths(copy := shutil.copytree(given.archive, tmp_path / "archive"))[-1]
    bucket.write_bytes(bucket.read_bytes()[:-20])
    with pytest.raises(SourceError, match=bucket.name):
        take_snapshot(site, copy)
    assert is_untouched(site)


def test_another_chain_is_refused_whichever_comes_first(world):
    ours, theirs = world(0), world(1)
    site = ours.empty_site()
    site.load(ours.lake, 128, 130)
    with pytest.raises(ChainError, match="another chain"):
        take_snapshot(site, theirs.archive)
    with connect(site.url) as connection:
        erase(connection)
        take_snapshot(site, theirs.archive)
        with pytest.raises(ChainError, match="another chain"):
            site.load(ours.lake, 128, 130)
        erase(connection)
    assert is_untouched(site)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_killed_command_claims_nothing_and_running_it_again_finishes(world, is_in_place):
    given = world()
    site = given.empty_site()
    site.load(given.lake, 128, LAST)
    if is_in_place:
        site.query("grant select on lumen_rows.balances to public")
    before, command = site.rows("contract_data_latest"), ("snapshot", "--archive", given.archive)

    def wait_for_its_session_to_end():
        with connect(site.url) as connection:
            wait_until(lambda: not lock_holders(connection, Lock.SNAPSHOT))

    def assert_that_nothing_is_claimed(*, was_publishing):
        wait_for_its_session_to_end()
        assert site.rows("contract_data_latest") == before
        assert not status_of(site).loaded
        assert ("balances" in status_of(site).lacking) == was_publishing
        assert any(row["ledger"] < 128 for row in site.rows("balances")) == (was_publishing and is_in_place)

    for step in STEPS_BEFORE_PUBLISHING:
        run_until_killed(site, f"lumen_etl.store.snapshots.{step}", *command)
        assert_that_nothing_is_claimed(was_publishing=False)
    for step in ["replacing:InPlace._run_step"] * is_in_place + STEPS_OF_THE_LAST_TRANSACTION:
        run_until_killed(site, f"lumen_etl.store.snapshots.{step}", *command)
        assert_that_nothing_is_claimed(was_publishing=True)
    with connect(site.url) as reader, reader.transaction():
        reader.execute("select from tokens")  # The command waits for this reader, with everything staged.
        process = site.start(*command)
        wait_until(lambda: process.poll() is not None or "is in use by" in process.log(), 180)
        process.kill()
        assert process.wait(60) == -9, process.log()
    assert_that_nothing_is_claimed(was_publishing=True)
    if is_in_place:
        assert "Loaded the state of ledger 127" in site.command(*command)
    else:
        run_until_killed(site, "lumen_etl.store.snapshots.publication:Publication.publish", *command)
        wait_for_its_session_to_end()
        assert "have ledger 127's snapshot" in site.command(*command)
    found, expected = present_values(site), present_values(given.whole)
    assert [found[name] for name in BUILT_IN] == [expected[name] for name in BUILT_IN]
    assert not leftovers(site)
    status = " ".join(site.command("status").split())
    assert "Snapshot: ledger 127, of every contract" in status
    # The commands do not have the plugin of `scores`.
    assert "missing or out of date in scores: " in status
    assert "a snapshot already" in site.command("snapshot", "--archive", given.archive, "--if-missing")


def test_the_command_says_what_is_wrong_with_its_arguments(world, site, tmp_path):
    assert "the nearest: 63 and 127" in site.command("snapshot", "--archive", world().archive, "--ledger", 64, status=1)
    assert "stellar-history.json" in site.command("snapshot", "--archive", tmp_path, status=1)


def test_the_command_names_a_selected_contract_that_is_not_deployed(world, site):
    selected = "--contract", TOKENS[0], "--contract", (absent := contract("absent"))
    output = site.command("snapshot", "--archive", world().archive, *selected)
    assert f"{absent} was not deployed" in output
    assert TOKENS[0] not in output


def test_a_new_version_needs_the_snapshot_again_and_only_that_table_is_loaded(world, built_in):
    given = world()
    site = given.empty_site()
    with site.pipeline(history_archive_url=str(given.archive)) as pipeline:
        result = dg.materialize([build_snapshot(NO_PREFIX)], resources={NO_PREFIX.pipeline_resource: pipeline})
    assert result.asset_materializations_for_node("state_snapshot")[0].metadata["ledger"].value == 127
    site.load(given.lake, 128, LAST)
    newer = replace(score_changes, version=2)
    site.install(*built_in, newer, replace(scores, of=newer))
    site.load(None, 128, LAST, tables=["score_changes"])
    assert status_of(site).lacking == ["scores"]
    with site.api() as api:
        assert api.get("/tables/scores").headers["X-Lumen-Complete"] == "false"
        assert list(take_snapshot(site, given.archive).rows) == ["scores"]
        assert api.get("/tables/scores").headers["X-Lumen-Complete"] == "true"
    assert present_values(site) == present_values(given.whole)
    assert not take_snapshot(site, given.archive, 63).is_new


def test_tables_that_a_snapshot_would_get_wrong_are_left_alone(world):
    @table(columns=[Text("entry")])
    def creations(changes):
        return changes.filter(change_type="created").with_columns(entry=key().json())

    @table(columns=[Text("entry")])
    def removals(changes):
        return changes.filter(change_type="removed").with_columns(entry=key().json())

    @table(columns=[Text("entry"), Boolean("is_new")])
    def flagged(changes):
        return changes.with_columns(entry=key().json(), is_new=pl.col("change_type") == "created")

    @table(columns=[Text("entry")])
    def with_events(changes, events):
        return changes.with_columns(entry=key().json())

    @table(columns=[Text("entry")])
    def opted_out(changes):
        return changes.with_columns(entry=key().json())

    given, appends = world(), [creations, removals, flagged, with_events, opted_out]
    latests = [
        latest(f"last_{of.name}", of=of, key=["contract_id", "entry"], snapshot=False if of is opted_out else None)
        for of in appends
    ]
    site = given.empty_site(*appends, *latests)
    site.load(given.lake, 2, 60)
    before = [site.rows(each.name) for each in latests]
    assert take_snapshot(site, given.archive).unsuited == ["last_creations", "last_flagged", "last_removals"]
    assert all(before)
    assert [site.rows(each.name) for each in latests] == before
    assert not status_of(site).lacking


def test_up_loads_a_snapshot_beside_the_follower(world):
    given = world()
    site, addresses = given.empty_site(), {"api_bind_addr": unused_address(), "dagster_bind_addr": unused_address()}
    with (
        DevRpc(given.chain) as rpc,
        site.background("up", "--snapshot", "--archive", given.archive, "--rpc", rpc.url, **addresses) as up,
    ):
        wait_until(lambda: up.poll() is not None or "Loaded the state of ledger 127" in up.log(), 240)
        assert up.poll() is None, up.log()
        assert site.table_status("balances").wanted["*"].span_of(128) == (128, LAST)
