"""Lumen ETL's definitions beside a team's own, and the commands in the team's Dagster instance."""

import re
import subprocess
import sys

import dagster as dg
import pytest

from lumen_etl.cli.ports import unused_address
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration import build_definitions, ledger_partitions, partition_span
from lumen_etl.orchestration.liveness import fail_abandoned_runs
from lumen_etl.orchestration.process import use_settings
from lumen_etl.store.postgres.database import Lock, connect
from lumen_etl.testing import DevRpc
from tests.support.feeds import want
from tests.support.harness import http_server, wait_until
from tests.support.installs import PROJECT

YAML = "# Ours.\ntelemetry:\n  enabled: false\n"
PREFIX = ["chain", "stellar"]
EVENTS = dg.AssetKey([*PREFIX, "events"])
PARTITIONS = ledger_partitions(key_prefix=PREFIX)


@pytest.fixture
def instance(site, lake):
    """A team's instance, in SQLite, which the site's DAGSTER_HOME names."""
    (home := site.folder / "team").mkdir()
    (home / "dagster.yaml").write_text(YAML)
    site.options |= {"dagster_home": home, "lake_url": str(lake)}
    use_settings(site.settings())
    with dg.DagsterInstance.from_config(str(home)) as opened:
        yield opened
    assert (home / "dagster.yaml").read_text() == YAML


class NoStorage(dg.ConfigurableIOManager):
    def handle_output(self, context, obj):
        raise AssertionError("our assets have no values to store")

    def load_input(self, context):
        raise AssertionError("our assets have no values to load")


def team_definitions(*assets):
    """Returns ours, merged with a team's that have every name which ours have without a prefix."""

    @dg.asset(group_name="stellar")
    def events() -> None:
        pass

    @dg.op
    def ingest():
        pass

    @dg.job
    def fill_gaps_job():
        ingest()

    @dg.sensor(job=fill_gaps_job)
    def fill_gaps():
        pass

    resources = {"io_manager": NoStorage(), "lumen_pipeline": "theirs", "pipeline": "theirs"}
    theirs = dg.Definitions(
        [events, *assets], None, [fill_gaps], [fill_gaps_job], resources, executor=dg.multiprocess_executor
    )
    return dg.Definitions.merge(theirs, build_definitions(key_prefix=PREFIX))


def tick(instance, definitions):
    sensor = definitions.resolve_sensor_def("chain_stellar_fill_gaps")
    arguments = {"instance_ref": instance.get_ref(), "definitions": definitions, "resources": definitions.resources}
    with dg.build_sensor_context(**arguments) as context:
        return sensor.evaluate_tick(context).run_requests


def green(instance, asset=EVENTS):
    states = instance.get_status_by_partition(asset, instance.get_dynamic_partitions(PARTITIONS.name), PARTITIONS)
    return [int(key[:10]) for key, state in (states or {}).items() if state and state.value == "MATERIALIZED"]


def test_importing_the_package_does_not_import_dagster():
    code = "import sys, lumen_etl.orchestration; assert not {'dagster', 'polars', 'psycopg'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_definitions_merge_and_keep_their_job_in_one_process(site, instance):
    definitions = team_definitions()
    dg.Definitions.validate_loadable(definitions)
    assert {dg.AssetKey("events"), EVENTS} <= set(definitions.resolve_all_asset_keys())
    job = definitions.resolve_job_def("chain_stellar_fill_gaps_job")
    assert job.executor_def.name == "in_process"
    assert {tuple(key.path[:2]) for key in job.asset_layer.executable_asset_keys} == {tuple(PREFIX)}
    with pytest.raises(ConfigError, match="unlike 'my-chain'"):
        build_definitions(key_prefix="my-chain")
    use_settings(site.settings(dagster_key_prefix="other"))
    with pytest.raises(ConfigError, match="key prefix chain/stellar, and DAGSTER_KEY_PREFIX is other"):
        build_definitions(key_prefix=PREFIX)


def test_a_teams_step_runs_for_a_partly_filled_partition_and_outlives_ours(site, instance):
    seen = []

    @dg.asset(deps=[EVENTS], partitions_def=PARTITIONS)
    def report(context) -> None:
        query = "select max(ledger) from events where ledger between %s and %s"
        seen.append(site.value(query, *partition_span(context.partition_key)))

    instance.add_dynamic_partitions(PARTITIONS.name, [key := "0000000020-0000000039"])
    config = {"ops": {"chain_stellar_ingest": {"config": {"to_ledger": 25}}}}
    job = team_definitions(report).resolve_implicit_global_asset_job_def()
    run_id = job.execute_in_process(config, instance, key, asset_selection=[EVENTS, report.key]).run_id
    assert seen == [25]

    # A run that goes on after the process of our step has exited must not be taken for a killed one.
    tags = instance.get_run_by_id(run_id).tags
    instance.delete_run(run_id)
    instance.add_run(dg.DagsterRun("job", run_id, tags=tags, status=dg.DagsterRunStatus.STARTED))
    site.query("select pg_terminate_backend(pid, 5000) from pg_locks where locktype = 'advisory' and database = "
               "(select oid from pg_database where datname = current_database())")  # fmt: skip
    with connect(site.url) as connection:
        fail_abandoned_runs(instance, connection)
    assert not instance.get_run_by_id(run_id).is_finished


def test_a_backfill_holds_the_sensor_off_before_its_ledgers_are_wanted(site, lake, instance):
    site.load(lake, 10, 12)
    with connect(site.url) as connection:
        connection.execute(
            f"""create function require_lock() returns trigger language plpgsql as $$ begin
                    assert exists (select from pg_locks join pg_database on database = pg_database.oid
                                   where classid = {Lock.BACKFILL.value} and datname = current_database());
                    return new;
                end $$;
                create trigger require_lock before insert or update on lumen.wanted
                for each row when (new.ledgers @> 20) execute function require_lock()"""
        )
    assert re.search(
        r"events: \d+ rows, new", site.command("backfill", "--from", 20, "--to", 25, dagster_key_prefix="a")
    )


def test_a_teams_runs_do_not_hold_back_the_gaps(site, lake, instance):
    site.load(lake, 2, 3)
    want(site, 20, 25)
    for key in ["0000000020-0000000039", "a", "b", "c"]:
        instance.add_run(dg.DagsterRun("theirs", tags={"dagster/partition": key}))
    (request,) = tick(instance, definitions := team_definitions())
    their_job = dg.define_asset_job("everything_of_ours", dg.AssetSelection.groups("chain_stellar_tables"))
    job = dg.Definitions.merge(definitions, dg.Definitions(jobs=[their_job])).resolve_job_def(their_job.name)
    instance.create_run_for_job(job, tags={"dagster/partition": request.partition_key})
    assert (request.partition_key, tick(instance, definitions)) == ("0000000020-0000000039", [])


def test_commands_learn_the_prefix_from_the_definitions(site, instance):
    assert "has not run Lumen ETL's definitions" in site.command("backfill", "--from", 20, "--to", 39)
    assert (instance.get_runs_count(), site.value("select count(*) from lumen_dagster.runs")) == (0, 1)
    tick(instance, team_definitions())
    assert green(instance) == [20]

    assert "has not run" not in site.command("backfill", "--from", 40, "--to", 65)
    site.command("rebuild", "transfers", "--force")
    assert [run.is_success for run in instance.get_runs()] == [True] * 5
    assert green(instance) == green(instance, dg.AssetKey([*PREFIX, "transfers"])) == [20, 40]
    assert {tuple(key.path[:2]) for key in instance.get_asset_keys()} == {tuple(PREFIX)}
    refusal = site.command("backfill", "--from", 2, "--to", 3, dagster_key_prefix="other", status=1)
    assert "DAGSTER_KEY_PREFIX is other, but Lumen ETL's assets have the key prefix chain/stellar" in refusal

    instance.report_runless_asset_event(dg.AssetMaterialization("events"))
    site.command("reset", "--yes")
    assert instance.get_asset_keys() == [dg.AssetKey("events")]


def test_up_follows_into_the_teams_instance_and_starts_no_dagster(site, instance, chain):
    with DevRpc(chain) as rpc, http_server(lambda _: None) as their_ui:
        options = {"rpc_url": rpc.url, "start_ledger": 80, "dagster_key_prefix": "chain/stellar", "api_workers": 1}
        addresses = {"api_bind_addr": unused_address(), "dagster_bind_addr": their_ui.removeprefix("http://")}
        with site.background("up", **options, **addresses) as up:
            wait_until(lambda: "Dagster     yours" in up.log() or up.poll(), 120)
            wait_until(lambda: green(instance) == [80] or up.poll(), 120, 0.5)
            assert up.poll() is None
    assert site.value("select to_regnamespace('lumen_dagster')") is None


def test_a_dagster_home_with_our_storage_is_our_own_instance(site, lake):
    (home := site.folder / "dagster_home").mkdir()
    (home / "dagster.yaml").write_text((PROJECT / "dagster_home/dagster.yaml").read_text())
    assert "Dagster" not in site.command("backfill", "--lake", lake, "--from", 2, "--to", 3, dagster_home=home)
    assert site.value("select count(*) from lumen_dagster.runs") == 1


def test_a_wrong_dagster_home_is_explained(site, lake):
    backfill = "backfill", "--lake", lake, "--from", 2, "--to", 3
    assert "is not a folder" in site.command(*backfill, dagster_home=site.folder / "absent", status=1)
    (site.folder / "dagster.yaml").write_text("storage: nonsense")
    assert "cannot be opened" in site.command(*backfill, dagster_home=site.folder, status=1)
