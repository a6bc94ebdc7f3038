"""`status` fits one screen, and leads with commands that mend what it reports."""

import json
import re
import shlex
import subprocess
import sys

from lumen_etl.cli.ports import unused_address
from lumen_etl.testing import DevRpc
from lumen_etl.testing.economy import POOL, TOKEN
from tests.support.harness import wait_until

PLUGIN = """
from lumen_etl.plugin import Integer, hookimpl, table

print("imported")

def make(name):
    def rows(events):
        return events.select("event_id", n={n})

    rows.__name__ = name
    return table(version={version}, events="transfer", columns=[Integer("n")])(rows)

@hookimpl
def register_tables():
    return [make(name) for name in {names}]
"""
FURTHER_TABLES = ["my_transactions", "my_calls", "my_trades", "my_lifetimes", "my_ledgers", "my_candles"]


def write_plugin(site, names=("mine",), n=1, version=1):
    site.options["plugins_dir"] = folder = site.folder / "plugins"
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(PLUGIN.format(names=names, n=n, version=version))


def screen(site, **variables):
    return site.command("status", **variables).removeprefix("imported\n")


def findings(site, **variables):
    return json.loads(site.command("status", "--json", **variables).removeprefix("imported\n"))["attention"]


def run_first_command(site, finding, **variables):
    """Runs the first command that the finding quotes, with the variables that precede it."""
    assignments, arguments = re.search("`([^`]*)lumen-etl ([^`]*)`", finding).groups()
    given = dict(word.lower().split("=") for word in assignments.split())
    site.command(*shlex.split(arguments), **variables | given)


def test_a_following_database_with_a_filter_and_a_hole_fits_one_screen(site, lake, chain):
    write_plugin(site, FURTHER_TABLES)
    site.options["contract_ids"] = TOKEN
    site.command("backfill", "--lake", lake, "--from", 20, "--to", 39)
    with DevRpc(chain) as rpc, site.background("follow", "--rpc", rpc.url, start_ledger=60) as follower:
        wait_until(lambda: "at the tip" in follower.log())
        text = screen(site)
    print(text)
    lines = text.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert lines[2] == "Needs attention:"
    attention, groups = text.split("\n\n")
    assert "`lumen-etl backfill --from 40 --to 59`" in attention
    assert "Events" in attention
    assert "missing" not in attention
    public = "select name from lumen.tables where (declaration->'public')::bool union select name from lumen.views"
    tables = [row["name"] for row in site.query(public)]
    named = re.findall(r"\w+", " ".join(line for line in groups.splitlines() if not line.startswith(" ")))
    assert sorted(named) == sorted(tables)
    assert named[0] == "events"
    assert re.findall(r"holds +([\d, -]+) \(", groups) == ["20-39, 60-99", "20-39", "20-39"]  # Events, state, details.
    assert "The follower has stopped" in findings(site)[0]


def test_tables_that_hold_the_same_ledgers_are_one_group(site, lake):
    site.load(lake, 2, 19)
    text = screen(site)
    assert "Nothing needs attention." in text
    assert re.findall("^  .*", text, re.MULTILINE) == ["  holds    2-19 (every contract; from lake)"]


def test_with_only_built_in_plugins_the_slow_libraries_are_not_imported(site, lake):
    site.load(lake, 2, 3)
    command = [sys.executable, "-X", "importtime", "-m", "lumen_etl", "status"]
    log = subprocess.run(
        command, cwd=site.folder, env=site.environment(), capture_output=True, text=True, check=True
    ).stderr
    imported = {line.rpartition(" ")[2] for line in log.splitlines()}
    assert "psycopg" in imported
    assert not imported & {"polars", "numba", "dagster", "flask"}


def test_the_command_for_a_gap_fills_it_whatever_the_filter_is_now(site, lake, chain):
    with DevRpc(chain, retention=60) as rpc:
        site.command("backfill", "--rpc", rpc.url, "--from", 30, "--to", 44, status=1)
        site.command("backfill", "--rpc", rpc.url, "--from", 25, "--to", 29, "--contract", POOL, status=1)
    for start in ("Ledgers 25-39 are missing from events", "Ledgers 30-39 are missing from events"):
        finding = findings(site, contract_ids=TOKEN)[0]
        assert finding.startswith(start)
        run_first_command(site, finding, lake_url=lake, contract_ids=TOKEN)
    assert findings(site) == []


def test_a_save_that_dev_refuses_is_not_to_be_applied_with_rebuild(site, lake):
    site.load(lake, 2, 9)
    write_plugin(site)
    (home := site.folder / "team").mkdir()  # With a team's instance, `dev` starts no Dagster.
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    options = {"dagster_home": home, "dagster_key_prefix": "stellar", "api_bind_addr": unused_address()}
    with site.background("dev", "--lake", lake, "--no-follow", **options) as dev:
        wait_until(lambda: "curl" in dev.log(), 180)
        write_plugin(site, n="undefined")
        wait_until(lambda: "is not applied" in dev.log(), 180)
        (finding,) = findings(site)
    assert "mine (the code of mine was edited). `lumen-etl dev` is running" in finding
    assert "rebuild" not in finding


def test_new_changed_broken_and_removed_plugins(site, lake):
    site.load(lake, 2, 9)
    for options, change in (({}, "mine (new)"), ({"n": 2}, "mine (the code of mine was edited)")):
        write_plugin(site, **options)
        (finding,) = findings(site)
        assert change in finding
        run_first_command(site, finding)
        assert findings(site) == []
    write_plugin(site, version=2)
    site.command("backfill", "--lake", lake, "--from", 10, "--to", 11)
    (finding,) = findings(site)
    assert "stale: mine (its version rose from 1 to 2)" in finding
    assert "  stale    2-9 " in screen(site)
    run_first_command(site, finding)
    assert "BALANCE_KEY_SYMBOL changed from the default to Bal" in findings(site, balance_key_symbol="Bal")[0]
    write_plugin(site, version=1)
    assert "the database has a newer version of mine" in findings(site)[0]
    assert "is not a folder" in findings(site, plugins_dir="absent")[0]
    (site.options["plugins_dir"] / "mine.py").write_text("raise ValueError('\\x1b[2J')")
    (finding,) = findings(site)
    assert "mine.py) did not load: ValueError" in finding
    assert "\x1b" not in screen(site)
    assert "`lumen-etl plugins drop mine`" in findings(site, plugins_dir="")[0]
