"""A plugin that does not load holds back only its own tables."""

import subprocess
import sys

import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.orchestration.home import dagster_home
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.testing import DevRpc
from tests.cli.test_commands import green
from tests.support import oracle
from tests.support.harness import wait_until

PLUGIN = """
from lumen_etl.plugin import hookimpl, table

@table(columns=[])
def {name}({source}):
    return {source}.select("event_id").unique()

@hookimpl
def register_tables():
    return [{name}]
"""
MINE = PLUGIN.format(name="mine", source="events")
HALF_WRITTEN = MINE[: MINE.index("event_id")]


@pytest.fixture
def folder(site):
    folder = site.options["plugins_dir"] = site.folder / "plugins"
    folder.mkdir()
    (folder / "mine.py").write_text(MINE)
    return folder


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (HALF_WRITTEN, "SyntaxError"),
        ("import sys; sys.exit(2)", "SystemExit"),
        (PLUGIN.format(name="mine", source="evnts"), "there is no input evnts"),
        (PLUGIN.format(name="tokens", source="events"), "two plugins declare it"),
    ],
    ids=["syntax", "exit", "declaration", "name"],
)
def test_only_its_tables_and_their_dependants_are_left_out(tmp_path, source, cause):
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "child.py").write_text(PLUGIN.format(name="child", source="mine"))
    (tmp_path / "other.py").write_text(PLUGIN.format(name="other", source="transfers"))
    installation = load_installation(tmp_path)
    assert {spec for spec in installation.catalog.specs if spec.name != "other"} == set(load_catalog().specs)
    assert "other" in installation.catalog.appends
    child, mine = sorted(map(str, installation.problems))
    assert "child.py) did not load: table child: there is no input mine" in child
    assert "mine.py) did not load" in mine
    assert cause in mine


def test_a_run_builds_the_other_tables_and_fails_only_if_it_asked_for_those(site, lake, chain, folder):
    def materialize(selection, partition):
        command = ["asset", "materialize", "-m", "lumen_etl.orchestration.definitions", "--select", selection]
        return subprocess.run(
            [sys.executable, "-m", "dagster", *command, "--partition", partition],
            env=site.environment(dagster_home=dagster_home(site.settings()), lake_url=lake),
            cwd=site.folder,
            capture_output=True,
            text=True,
        )

    site.command("backfill", "--lake", lake, "--from", 60, "--to", 61)
    (folder / "mine.py").write_text(HALF_WRITTEN)
    unrelated = materialize("events", "0000000020-0000000039")
    assert unrelated.returncode == 0, unrelated.stderr
    assert "mine.py) did not load: SyntaxError" in unrelated.stderr
    mixed = materialize("events,mine", "0000000040-0000000059")
    assert mixed.returncode == 1
    assert "mine could not be built: the plugin mine" in mixed.stderr
    assert (green(site, "events"), green(site, "mine")) == ([20, 40], [])

    assert "mine.py) did not load" in site.command("backfill", "--lake", lake, "--from", 62, "--to", 63, status=1)
    assert site.rows("events") == oracle.of_chain(chain, first=20, last=63)


def test_the_follower_goes_on_and_retention_keeps_what_the_table_missed_wanted(site, lake, chain, folder):
    site.catalog = load_catalog(folder)
    site.load(lake, 2, 19)
    (folder / "mine.py").write_text(HALF_WRITTEN)
    with (
        DevRpc(chain) as rpc,
        site.background("follow", "--rpc", rpc.url, start_ledger=20, retention_ledgers=20) as follower,
    ):
        wait_until(lambda: follower.poll() or site.value("select retention_floor from lumen.progress") == 80)
    assert "mine.py) did not load: SyntaxError" in follower.log()
    assert site.rows("events") == oracle.of_chain(chain, first=80)
    assert site.table_status("mine").gaps == Ranges([(20, 99)])
    with site.api() as api:
        assert api.get("/tables/transfers").json()["data"]
