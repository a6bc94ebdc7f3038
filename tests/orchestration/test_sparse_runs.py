"""A sparse selection needs few Dagster runs, and Dagster's states are still true afterwards."""

import dagster as dg
import pytest

from lumen_etl.chain.ranges import Span
from lumen_etl.orchestration.assets import build_assets
from lumen_etl.orchestration.contents import PartitionContents
from lumen_etl.orchestration.names import NO_PREFIX
from lumen_etl.orchestration.partitions import span_of
from lumen_etl.orchestration.storage import open_instance
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.testing.economy import POOL
from tests.orchestration.test_partition_states import Operator
from tests.support.dagster_states import partition_states

SIZE = 2


@pytest.fixture
def site(site):
    site.options["partition_ledgers"] = SIZE
    return site


def test_one_run_stores_many_partitions_and_each_reports_what_it_holds(site, lake):
    site.command("backfill", "--lake", lake, "--from", 11, "--to", 30, "--contract", POOL)
    with open_instance(site.settings()) as instance, site.pipeline() as pipeline:
        assert instance.get_runs_count() == 1
        for name in ("events", "swaps", "pools"):
            green = [first for first, state in partition_states(instance, name).items() if state]
            assert green == list(range(12, 30, SIZE))
        connection = pipeline.connect()
        swaps, events = (
            {
                record.partition_key: record
                for record in instance.fetch_materializations(NO_PREFIX.asset_key(name), 100, ascending=True).records
            }
            for name in ("swaps", "events")
        )
        for key in (key for key in swaps if 12 <= int(key[:10]) < 30):
            contents = PartitionContents.read(connection, declared_tables(connection)["swaps"], span_of(key))
            reported = swaps[key].asset_materialization
            metadata = {name: entry.value for name, entry in reported.metadata.items()}
            assert metadata == contents.metadata(connection, pipeline.database)
            assert reported.tags["dagster/input_event_pointer/events"] == str(events[key].storage_id)


def test_the_sensor_fills_many_sparse_gaps_in_one_run(site, lake):
    with site.pipeline(lake_url=str(lake)) as pipeline, open_instance(site.settings()) as instance:
        operator = Operator(site, lake, instance)
        operator.contract_ids = [POOL]
        record_wanted(pipeline.connect(), Scope(Span(20, 59), frozenset([POOL])), with_state=True)
        (request,) = operator.requests()
        with operator.resources() as resources:
            assets = build_assets(NO_PREFIX, site.catalog)
            assert dg.materialize([assets], request.run_config, instance, resources, request.partition_key).success
        assert operator.requests() == []
        assert [first for first, state in operator.states("copies").items() if state] == list(range(20, 60, SIZE))
