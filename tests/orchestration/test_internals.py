"""Dagster's private parts are used in one module, and are still what that module takes them for."""

import ast
import inspect
import random
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import dagster as dg
import pytest
import sqlalchemy
from dagster._annotations import is_public

from lumen_etl.orchestration import internals
from lumen_etl.orchestration.engines import engine_url
from lumen_etl.store.postgres.database import open_database
from tests.support.installs import PROJECT

INTERNALS = Path(internals.__file__).resolve()
SOURCES = [
    path
    for package in ("lumen_etl", "api", "plugins")
    for path in (PROJECT / package).rglob("*.py")
    if path.resolve() != INTERNALS
]
PUBLIC_MODULES = {"dagster", "dagster_postgres", "dagster_celery.launcher", "dagster_celery.tasks"}
# The parameters that `internals` passes to methods that Dagster does not mark as public.
INSTANCE_METHODS = {
    "from_config": ["config_dir"],
    "add_run_tags": ["run_id", "new_tags"],
    "all_logs": ["run_id", "of_type"],
    "report_run_failed": ["dagster_run", "message"],
    "report_run_canceling": ["run"],
    "report_run_canceled": ["dagster_run"],
    "create_run_for_job": ["job_def", "run_config", "tags", "job_code_origin", "parent_run_id", "root_run_id"],
    "launch_run": ["run_id", "workspace"],
    "update_asset_cached_status_data": ["asset_key", "cache_values"],
}


def is_public_method(name):
    return any(is_public(vars(base)[name]) for base in dg.DagsterInstance.__mro__ if name in vars(base))


def private_uses(node, in_orchestration):
    if isinstance(node, ast.Import | ast.ImportFrom):
        modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        for module in (module for module in modules if module.startswith("dagster")):
            if module not in PUBLIC_MODULES or any(alias.name.startswith("_") for alias in node.names):
                yield module
    elif isinstance(node, ast.Constant) and "dagster._" in str(node.value):
        yield node.value
    elif isinstance(node, ast.Attribute) and in_orchestration:
        owner = ast.unparse(node.value)
        is_private = node.attr.startswith("_") and not node.attr.startswith("__") and owner != "self"
        if is_private or (owner.endswith("instance") and not is_public_method(node.attr)):
            yield ast.unparse(node)


def test_no_other_module_uses_a_private_part_of_dagster():
    def uses_in(path):
        text = path.read_text()
        return [use for node in ast.walk(ast.parse(text)) for use in private_uses(node, "import dagster" in text)]

    assert {"dagster._serdes", "launcher._instance", "instance.launch_run"} <= set(uses_in(INTERNALS))
    assert {str(path): uses for path in SOURCES if (uses := uses_in(path))} == {}


def test_this_is_the_dagster_that_the_internals_were_written_for():
    message = "Check each function of lumen_etl/orchestration/internals.py against this Dagster, then update this test."
    assert version("dagster").startswith("1.13."), message
    assert find_spec(f"{internals.DAEMON_MODULE}.__main__"), message


@pytest.mark.parametrize(("method", "parameters"), INSTANCE_METHODS.items())
def test_the_unpublished_methods_keep_their_parameters(method, parameters):
    assert set(parameters) <= set(inspect.signature(getattr(dg.DagsterInstance, method)).parameters)


@pytest.fixture
def instance(tmp_path):
    with dg.DagsterInstance.local_temp(str(tmp_path), overrides={"run_retries": {"enabled": True}}) as instance:
        yield instance


def test_partitions_are_listed_in_the_order_of_appending(instance):
    instance.add_dynamic_partitions("ledgers", ["a", "c", "d"])
    internals.append_partitions(instance, "ledgers", ["b", "c", "d"])
    assert instance.get_dynamic_partitions("ledgers") == ["a", "b", "c", "d"]


def test_a_partition_shown_as_missing_stays_so_until_it_is_materialized_again(instance):
    asset, ledgers = dg.AssetKey("table"), dg.DynamicPartitionsDefinition(name="ledgers")
    instance.add_dynamic_partitions("ledgers", ["a", "b", "c"])

    def green_after(*keys):
        for key in keys:
            instance.report_runless_asset_event(dg.AssetMaterialization(asset, partition=key))
        return internals.PartitionStatusCache(instance, ledgers).states(asset).materialized

    assert green_after("a", "b") == {"a", "b"}
    internals.PartitionStatusCache(instance, ledgers).show_as_missing(asset, {"a"})
    assert [green_after(), green_after("c"), green_after("a")] == [{"b"}, {"b", "c"}, {"a", "b", "c"}]


def test_partition_states_are_those_that_dagster_works_out_from_the_events():
    instance = dg.DagsterInstance.ephemeral()
    ledgers, rng, seen = dg.DynamicPartitionsDefinition(name="ledgers"), random.Random(1), set()
    asset, keys = dg.AssetKey("table"), ["a", "b", "c"]
    instance.add_dynamic_partitions("ledgers", keys)

    @dg.asset(name="table", partitions_def=ledgers)
    def table(): ...

    job = dg.Definitions([table], jobs=[dg.define_asset_job("job")]).resolve_job_def("job")

    def plan(key):
        return instance.create_run_for_job(job, tags={internals.PARTITION_NAME_TAG: key})

    def materialize(key):
        instance.report_runless_asset_event(dg.AssetMaterialization(asset, partition=key))

    def list_another(_):
        keys.append(f"z{len(keys)}")
        instance.add_dynamic_partitions("ledgers", keys[-1:])

    steps = [materialize] * 6 + [plan, list_another, lambda key: instance.report_run_failed(plan(key))]
    for number in range(30):
        rng.choice(steps)(rng.choice(keys[:4]))
        if number == 25:
            instance.wipe_assets([asset])
        found = internals.PartitionStatusCache(instance, ledgers).states(asset)
        stored = instance.get_asset_records([asset])
        instance.event_log_storage.wipe_asset_cached_status(asset)
        expected = instance.get_status_by_partition(asset, keys, ledgers) or {}
        for record in stored:
            instance.update_asset_cached_status_data(asset, record.asset_entry.cached_status)
        by_name = dict(zip(("MATERIALIZED", "FAILED", "IN_PROGRESS"), found, strict=True))
        assert {key: name for name, own in by_name.items() for key in own} == {
            key: status.value for key, status in expected.items() if status
        }
        seen |= {name for name, own in by_name.items() if own}
    assert len(seen) == 3


def test_a_check_and_an_observation_replace_the_partitions_earlier_ones(instance):
    asset = dg.AssetKey("table")
    for passed in (True, False):
        internals.report_check(instance, dg.AssetCheckResult(passed=passed, asset_key=asset, check_name="sound"), "a")
        internals.replace_observation(instance, dg.AssetObservation(asset, str(passed), partition="a"))
        assert internals.check_results(instance, dg.AssetCheckKey(asset, "sound")) == {"a": passed}
        assert internals.newest_check(instance, dg.AssetCheckKey(asset, "sound")).passed == passed
    assert [record.asset_observation.description for record in instance.fetch_observations(asset, 9).records] == [
        "False"
    ]


def test_a_partitions_newest_reports_leave_out_those_from_before_a_wipe(instance):
    asset = dg.AssetKey("table")

    def newest_after(*events):
        for kind, text, key in events:
            instance.report_runless_asset_event(kind(asset, text, partition=key))
        reports = internals.newest_reports(instance, asset, "a")
        return [(report.asset_materialization or report.asset_observation).description for report in reports]

    made, seen = dg.AssetMaterialization, dg.AssetObservation
    assert newest_after((made, "1", "a"), (seen, "2", "a"), (made, "3", "a"), (seen, "4", "b")) == ["2", "3"]
    instance.wipe_assets([asset])
    assert newest_after((seen, "5", "a")) == ["5"]


def test_a_runs_errors_and_its_retry_are_read(instance):
    @dg.asset
    def broken():
        raise dg.Failure("outer") from ValueError("inner: with a colon")

    def failed_run(retries):
        result = dg.materialize(
            [broken], instance=instance, raise_on_error=False, tags={"dagster/max_retries": retries}
        )
        return instance.get_run_by_id(result.run_id)

    assert internals.run_errors(instance, failed_run("0")) == [internals.RunError("inner: with a colon", True, False)]
    assert [internals.will_retry(failed_run(retries)) for retries in "01"] == [False, True]


def test_an_engine_without_a_pool_gets_one_and_earlier_ones_let_go_of_their_connections(site):
    sessions = set()
    with open_database(site.settings()) as database:
        engines = []
        for _ in range(3):
            engines.append(sqlalchemy.create_engine(engine_url(database), poolclass=sqlalchemy.NullPool))
            for _ in range(4):
                with engines[-1].connect() as connection:
                    sessions.add(connection.exec_driver_sql("select pg_backend_pid()").scalar())
        assert (len(sessions), [engine.pool.checkedin() for engine in engines]) == (3, [0, 0, 1])
        engines[-1].dispose()


def test_an_engine_looks_up_a_tables_columns_once_until_it_changes_the_schema(site):
    site.query("create schema lumen_dagster")
    table = sqlalchemy.Table("notes", sqlalchemy.MetaData(), sqlalchemy.Column("id", sqlalchemy.Integer))
    with open_database(site.settings()) as database:
        engine, statements = sqlalchemy.create_engine(engine_url(database)), []
    sqlalchemy.event.listen(engine, "before_cursor_execute", lambda *event: statements.append(event[2]))

    def columns():
        inspector = sqlalchemy.inspect(engine)
        return inspector.has_table("notes") and [column["name"] for column in inspector.get_columns("notes")]

    assert not columns()
    table.create(engine)
    assert columns() == ["id"]
    statements.clear()
    assert (columns(), statements) == (["id"], [])
    with engine.begin() as connection:
        connection.execute(sqlalchemy.DDL("alter table notes add body text"))
    assert columns() == ["id", "body"]
    engine.dispose()


def test_a_pooled_connection_that_was_lost_while_idle_is_replaced(site):
    with open_database(site.settings()) as database:
        engine = sqlalchemy.create_engine(engine_url(database), poolclass=sqlalchemy.NullPool)

    def session():
        with engine.connect() as connection:
            return connection.exec_driver_sql("select pg_backend_pid(), current_setting('search_path')").one()

    lost, _ = session()
    site.query("select pg_terminate_backend(%s, 10000), pg_sleep(0.2)", lost)
    new, schema = session()
    assert (new != lost, schema) == (True, "lumen_dagster")
    engine.dispose()
