"""Dagster's partitions and checks agree with `lumen-etl status`, whatever is run, canceled or changed."""

import json
import math
import random
from contextlib import contextmanager
from unittest.mock import patch

import dagster as dg
import pytest

from lumen_etl.orchestration import sensors
from lumen_etl.orchestration.assets import build_assets
from lumen_etl.orchestration.building import build_tables_job
from lumen_etl.orchestration.names import NO_PREFIX, Names
from lumen_etl.orchestration.partitions import key_of
from lumen_etl.orchestration.sensors import build_gap_sensor
from lumen_etl.orchestration.storage import open_instance
from lumen_etl.plugin import Address, latest, table
from lumen_etl.testing.economy import TOKEN, USDC, XLM
from tests.support.dagster_states import partition_states

SIZE, LAKE_END = 20, 99
TABLES = ["events", "storage_changes", "copies", "last_copies"]
FILTERS = [[], [], [USDC], [XLM], [USDC, TOKEN]]


class Operator:
    """Does what a user can do in Dagster, through the real assets and sensor."""

    def __init__(self, site, lake, instance, names=NO_PREFIX):
        self.site, self.lake, self.instance, self.names = site, lake, instance, names
        self.contract_ids, self.version = [], 0
        self.change_version()

    def change_version(self):
        self.version += 1

        @table(columns=[Address("emitter")], version=self.version)
        def copies(events):
            return events.select("event_id", emitter="contract_id")

        self.site.install(copies, latest("last_copies", of=copies, key="emitter"))

    @contextmanager
    def resources(self):
        with self.site.pipeline(lake_url=str(self.lake), contract_ids=self.contract_ids) as pipeline:
            yield {self.names.pipeline_resource: pipeline}

    def materialize(self, first, tables=TABLES, *, cancel=False, downstream=(), **config):
        def cancel_run(*_):
            (record,) = self.instance.get_run_records(dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED]))
            self.instance.report_run_canceling(record.dagster_run)
            raise dg.DagsterExecutionInterruptedError

        with self.resources() as resources:
            if cancel:
                resources[self.names.pipeline_resource].on_progress = cancel_run
            return dg.materialize(
                [build_assets(self.names, self.site.catalog), *downstream],
                {
                    "ops": {self.names.ingest_op: {"config": config}},
                    "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
                },
                self.instance,
                resources,
                key_of(first, SIZE),
                raise_on_error=False,
                selection=[*map(self.names.asset_key, tables), *(asset.key for asset in downstream)],
            )

    def tick(self):
        """Evaluates the sensor, and returns the first ledgers of the partitions that it would launch."""
        return sorted(int(request.partition_key[:10]) for request in self.requests())

    def requests(self):
        # On a slow machine, the sensor would leave part of its mirroring for the next tick.
        with self.resources() as resources, patch.object(sensors, "_MIRROR_SECS", math.inf):
            assets, sensor = build_assets(self.names, self.site.catalog), build_gap_sensor(self.names)
            definitions = dg.Definitions([assets], None, [sensor], [build_tables_job(self.names)], resources)
            with dg.build_sensor_context(
                instance_ref=self.instance.get_ref(), resources=resources, definitions=definitions
            ) as context:
                return sensor.evaluate_tick(context).run_requests

    def states(self, name):
        return partition_states(self.instance, name)

    def status(self):
        return json.loads(self.site.command("status", "--json"))


@pytest.fixture
def operator(site, lake):
    with site.pipeline(lake_url=str(lake)), open_instance(site.settings()) as instance:
        yield Operator(site, lake, instance)


def ledgers(ranges):
    return {ledger for first, last in ranges for ledger in range(first, last + 1)}


def complete_ledgers(of_table, followed):
    """Works out from `status --json` alone which ledgers are held for all the followed contracts, with no gap."""

    def at_version(contract, is_current):
        entries = (e for e in of_table["coverage"] if contract in (None, e["contract_id"]))
        return ledgers(r for e in entries if (e["version"] == of_table["version"]) == is_current for r in e["ledgers"])

    if followed:
        held = set.intersection(
            *((at_version("*", True) - at_version(c, False)) | at_version(c, True) for c in followed)
        )
    else:
        held = at_version("*", True) - at_version(None, False)
    return held - ledgers(of_table["gaps"])


def assert_agrees(operator):
    launched, status = operator.tick(), operator.status()
    assert status["followed_contracts"] == sorted(operator.contract_ids)
    all_gaps = set()
    for name in TABLES:
        of_table, states = status["tables"][name], operator.states(name)
        complete, gaps = complete_ledgers(of_table, operator.contract_ids), ledgers(of_table["gaps"])
        with_gaps = {ledger - ledger % SIZE for ledger in gaps}
        whole = {first for first in range(0, 200, SIZE) if set(range(max(first, 2), first + SIZE)) <= complete}
        assert {first for first, state in states.items() if state == "MATERIALIZED"} == whole, name
        assert {first for first, state in states.items() if state not in ("MATERIALIZED", None)} <= with_gaps, name
        check = NO_PREFIX.check_key(name, "no_gaps")
        newest = operator.instance.get_latest_asset_check_evaluation_record(check)
        assert (newest is not None and newest.status.value == "FAILED") == bool(gaps), name
        for result in operator.instance.event_log_storage.get_asset_check_partition_info([check]):
            if result.partition_key:
                expected = "FAILED" if int(result.partition_key[:10]) in with_gaps else "SUCCEEDED"
                assert result.latest_execution_status.value == expected, (name, result.partition_key)
        all_gaps |= with_gaps
    assert launched == sorted(all_gaps)[-4:]
    return status


@pytest.mark.parametrize("seed", range(3))
def test_the_states_equal_status_after_random_backfills_filters_cancels_and_version_changes(operator, seed):
    rng = random.Random(seed)
    operator.tick()
    operator.instance.add_dynamic_partitions(NO_PREFIX.partitions, [key_of(LAKE_END + 1, SIZE)])
    actions = ["whole"] * 4 + ["part"] * 2 + ["cancel"] * 2 + ["filter", "filter", "version", "fill", "rebuild", "fail"]
    rng.shuffle(actions)
    status = assert_agrees(operator)
    for action in ["whole", *actions]:
        first, contracts, before = rng.randrange(0, LAKE_END, SIZE), rng.choice(FILTERS), status
        print(action, first, contracts)
        match action:
            case "whole":
                assert operator.materialize(first).success
            case "part":
                start = first + rng.randint(-10, 25)
                config = {"from_ledger": start, "to_ledger": start + rng.randint(5, 30), "contract_ids": contracts}
                assert operator.materialize(first, **config).success
            case "cancel":
                operator.materialize(first, cancel=True, contract_ids=contracts, force=True)
            case "filter":
                operator.contract_ids = contracts
            case "version":
                operator.change_version()
            case "fill":
                for first in operator.tick():
                    operator.materialize(first, only_gaps=True)
            case "rebuild":
                operator.materialize(first, ["copies"], contract_ids=[])
            case "fail":
                assert not operator.materialize(LAKE_END + 1, to_ledger=LAKE_END + 5).success
        status = assert_agrees(operator)
        if action == "cancel":
            assert status["tables"] == before["tables"]


def test_a_partly_filled_partition_is_not_green_even_before_the_sensor_and_its_downstream_assets_run(operator):
    @dg.asset(deps=["copies"], partitions_def=NO_PREFIX.partitions_def)
    def report():
        pass

    operator.tick()
    for first in (20, 40):  # The range leaves nothing of the second.
        result = operator.materialize(first, downstream=[report], from_ledger=22, to_ledger=30, contract_ids=[USDC])
        assert result.success
        assert [event.partition for event in result.asset_materializations_for_node("report")] == [key_of(first, SIZE)]
        assert set(operator.states("copies").values()) == {None}
    (record,) = operator.instance.fetch_materializations(
        dg.AssetRecordsFilter(dg.AssetKey("events")), 1, None, True
    ).records
    assert record.asset_materialization.metadata["holds"].value == f"ledgers 22-30 for {USDC}"


def test_partitions_that_are_rebuilt_without_a_run_show_their_new_version_and_rows(operator):
    def newest(name, first):
        same_partition = dg.AssetRecordsFilter(dg.AssetKey(name), asset_partitions=[key_of(first, SIZE)])
        return operator.instance.fetch_materializations(same_partition, 1).records[0]

    @table(columns=[Address("emitter")], version=2)
    def copies(events):
        return events.select("event_id", emitter="contract_id").filter(emitter=USDC)

    operator.tick()
    for first in (20, 40):
        assert operator.materialize(first, to_ledger=50).success
    operator.tick()
    of_events = newest("events", 20).storage_id
    operator.site.install(copies, latest("last_copies", of=copies, key="emitter"))
    operator.site.load(operator.lake, 20, 50)
    assert_agrees(operator)

    for first, state in (20, None), (40, dg.MetadataValue.text("Partly filled")):
        query = "select count(*) from events where contract_id = %s and ledger between %s and %s"
        metadata = newest("copies", first).asset_materialization.metadata
        assert metadata["dagster/partition_row_count"].value == operator.site.value(query, USDC, first, first + 19)
        assert metadata.get("state") == state
        for name in ("copies", "last_copies"):
            tags = newest(name, first).asset_materialization.tags
            assert tags["dagster/code_version"] == operator.status()["tables"][name]["version"]
    reported = newest("copies", 20).storage_id
    operator.tick()
    assert (newest("events", 20).storage_id, newest("copies", 20).storage_id) == (of_events, reported)


def test_tables_that_a_run_writes_without_being_selected_turn_green_with_it(operator):
    operator.tick()
    assert operator.materialize(20, ["events", "copies"]).success
    assert [operator.states(name)[20] for name in TABLES] == ["MATERIALIZED"] * 4
    again = operator.materialize(20).asset_materializations_for_node("ingest")
    assert {event.metadata["compared with before"].value for event in again} == {"nothing to write"}


def test_a_prefix_changes_every_name_and_leaves_a_teams_events_alone(site, lake):
    names = Names(("chain",))
    with site.pipeline(lake_url=str(lake)), open_instance(site.settings()) as instance:
        operator = Operator(site, lake, instance, names)
        operator.tick()
        assert operator.materialize(20, ["events"]).success
        assert operator.tick() == [20]
        assert sorted(key.path for key in instance.get_asset_keys()) == [
            ["chain", name] for name in ("calls", "events", "ledgers", "storage_changes", "trades", "transactions")
        ]
        assert (len(instance.get_dynamic_partitions("chain_ledgers")), instance.get_dynamic_partitions("ledgers")) == (
            5,
            [],
        )


def test_checks_run_without_a_partition_judge_the_whole_table(operator):
    operator.tick()
    operator.materialize(20, ["events"])
    with operator.resources() as resources:
        definitions = dg.Definitions([build_assets(NO_PREFIX, operator.site.catalog)], resources=resources)
        checks = {NO_PREFIX.check_key(name, "no_gaps") for name in ("events", "copies")}
        job = definitions.resolve_implicit_global_asset_job_def()
        only_checks = job.get_subset(asset_selection=set(), asset_check_selection=checks)
        result = only_checks.execute_in_process(instance=operator.instance)
    found = {e.asset_key.path[0]: (e.passed, e.metadata["ledgers"].value) for e in result.get_asset_check_evaluations()}
    assert found == {"events": (True, "none"), "copies": (False, "20-39")}
