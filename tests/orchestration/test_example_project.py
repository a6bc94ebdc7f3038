"""Installs examples/dagster_project, and materializes it with Dagster's and dbt's own commands."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import dagster as dg
import pytest
from werkzeug.wrappers import Response

from lumen_etl.store.postgres.database import connect
from lumen_etl.testing import Chain, mint, transfer, write_lake
from tests.support.feeds import HOLDERS, A, moves
from tests.support.harness import http_server
from tests.support.installs import PROJECT

DBT_PACKAGES = Path(sys.prefix) / "dbt"
VOLUMES = "select ledger, contract_id, count(*), sum(amount) from stellar.transfers group by 1, 2"
MINTS = "select ledger, event_id, contract_id, kind, amount::text from stellar.transfers where kind = 'mint'"
RUN_AS_THE_SENSOR_ASKS = """
import dagster as dg
from analytics.definitions import defs

instance, sensor = dg.DagsterInstance.get(), defs.resolve_sensor_def("transfers_changed")
(request,) = sensor.evaluate_tick(dg.build_sensor_context(instance, definitions=defs)).run_requests
defs.resolve_job_def(sensor.job_name).execute_in_process(instance=instance, tags=request.tags)
"""

pytestmark = pytest.mark.skipif(not DBT_PACKAGES.exists(), reason="dbt is not installed; `make pytest` installs it")


def lake_of(folder, *, is_rewritten=False):
    """In the rewritten lake, ledger 44 has no rows, and ledger 45 has other amounts."""
    chain = Chain()
    for ledger in range(2, 60):
        changed = [45] if is_rewritten else []
        rows = [transfer(*move[1:]) for move in moves(ledger, ledger, changed)]
        rows.append(mint(A, HOLDERS[0], 2**100 + ledger + (ledger in changed)))
        chain.close(*([] if is_rewritten and ledger == 44 else rows))
    return write_lake(chain, folder)


@pytest.fixture
def refusing_proxy():
    """`dbt --version` looks online for a newer release, and this keeps it on this machine."""
    with http_server(lambda _: Response(status=403)) as url:
        yield {"https_proxy": url, "http_proxy": url, "no_proxy": ""}


@pytest.mark.timeout(900)
def test_the_example_follows_new_ledgers_an_older_backfill_and_a_rewind(site, refusing_proxy):
    source = shutil.copytree(PROJECT / "examples/dagster_project", site.folder / "project")
    lake, rewritten = lake_of(site.folder / "lake"), lake_of(site.folder / "rewritten", is_rewritten=True)
    site.options |= {"dagster_home": source / "dagster_home", "database_schema": "stellar", "lake_url": str(lake)}
    prefix = site.folder / "installed"
    packages = prefix / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    paths = {"PYTHONPATH": f"{packages}:{DBT_PACKAGES}", "PATH": f"{DBT_PACKAGES / 'bin'}:{os.environ['PATH']}"}
    # dbt starts five times, and would otherwise compile its modules each time.
    environment = site.environment(pythondontwritebytecode="") | refusing_proxy | paths

    def run(*command):
        result = subprocess.run(command, env=environment, cwd=site.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    def assert_rows_equal_plain_sql():
        with connect(site.url) as database, closing(sqlite3.connect(site.folder / "warehouse.sqlite")) as warehouse:
            volumes = database.execute("select ledger, token, transfers, volume from analytics.token_volumes")
            assert sorted(volumes) == sorted(database.execute(VOLUMES))
            assert sorted(warehouse.execute("select * from events")) == sorted(database.execute(MINTS))

    def ledgers_by_writer():
        """Returns the ledgers of the model's rows, grouped by the transaction that wrote them."""
        query = """select array_agg(distinct ledger) as ledgers from analytics.token_volumes
                   group by xmin::text::int8 order by xmin::text::int8"""
        return [row["ledgers"] for row in site.query(query)]

    # With no index to fetch from, pip fails unless the pinned packages meet all of the project's requirements.
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--prefix", prefix, source)
    dbt_project = packages / "analytics/dbt"
    run("dbt", "parse", "--project-dir", dbt_project, "--profiles-dir", dbt_project)

    # One run, under the project's executor, fills part of a partition and builds on it.
    instance, partition = dg.DagsterInstance.from_config(str(source / "dagster_home")), "0000000040-0000000059"
    instance.add_dynamic_partitions("stellar_ledgers", [partition])
    config = '{"ops": {"stellar_ingest": {"config": {"to_ledger": 50}}}}'
    selection = "stellar/events,stellar/transfers,events,token_volumes"
    materialize = sys.executable, "-m", "dagster", "asset", "materialize", "-m", "analytics.definitions"
    run(*materialize, "--select", selection, "--partition", partition, "--config-json", config)
    assert_rows_equal_plain_sql()
    assert ledgers_by_writer() == [[*range(40, 51)]]

    site.load(lake, 51, 55)
    site.load(lake, 10, 15)
    site.load(rewritten, 40, 50, force=True)
    run(sys.executable, "-c", RUN_AS_THE_SENSOR_ASKS)
    assert_rows_equal_plain_sql()
    assert ledgers_by_writer() == [[*range(40, 44), *range(46, 51)], [*range(10, 16), 45, *range(51, 56)]]

    with instance:
        assert [recorded.is_success for recorded in instance.get_runs()] == [True] * 2
        assert len(instance.fetch_materializations(dg.AssetKey("events"), limit=10).records) == 2
        for asset in ("events", "token_volumes"):
            tags = instance.get_latest_materialization_event(dg.AssetKey(asset)).asset_materialization.tags
            assert "dagster/input_data_version/stellar/transfers" in tags
