"""A table's version follows its settings and its code, and processes that differ in them do not mix their rows."""

import importlib
import itertools
import sys
import threading
from contextlib import contextmanager

import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.pipeline.follow.follower import Follower
from lumen_etl.pipeline.plugins.catalog import Catalog, load_catalog
from lumen_etl.pipeline.plugins.fingerprints import fingerprint_of
from lumen_etl.testing import Chain, DevRpc, account, contract, event, write, write_lake
from tests.support import reference_pages
from tests.support.harness import wait_until

COIN, A = contract("coin"), account("a")
PLUGIN = '''
"""A plugin."""
import os

from lumen_etl.plugin import Integer, hookimpl, latest, table

from . import sums
from .sums import STEP

UNUSED = 1


def scaled(n: int) -> int:
    return n * STEP


@table(events="tick", columns=[Integer("n", "A number.")])
def counted(events, settings):
    """One row for each tick."""
    return events.select("event_id", n=scaled(sums.total(settings)))


@table(columns=[Integer("n")])
def copied(counted):
    return counted


@table(events=["tick"], columns=[Integer("n")])
def other(events):
    return events.select("event_id", n=int(os.environ.get("OTHER_NUMBER", "0")))


@hookimpl
def register_tables():
    return [counted, copied, other, latest("newest", of=counted, key="contract_id")]
'''
HELPERS = """
STEP = 2
RATES = {}
RATES["base"] = 1


def total(settings):
    return RATES["base"] + settings.page_size


def unused():
    return 0
"""
FILE = """
from lumen_etl.plugin import Integer, hookimpl, table

@table(events="tick", columns=[Integer("n")])
def quick(events):
    return events.select("event_id", n={n})

@hookimpl
def register_tables():
    return [quick]
"""
COUNTED = {"counted", "copied", "newest"}


def tick(chain):
    chain.close(event(COIN, ["tick"]), write(COIN, ["Balance", A], 1), write(COIN, ["Bal", A], 2))


@pytest.fixture(scope="module")
def ticks(tmp_path_factory):
    """Ledgers 2 to 9."""
    chain = Chain()
    for _ in range(8):
        tick(chain)
    return write_lake(chain, tmp_path_factory.mktemp("ticks"))


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Loads the package anew, as a new process would, with each old text replaced by the new one."""
    numbers = itertools.count()

    def load(*edits, installed=False):
        folder = tmp_path / str(next(numbers)) / ("site-packages" if installed else "src")
        (folder / "mine").mkdir(parents=True)
        assert all(old in PLUGIN + HELPERS for old, _ in edits)
        for name, source in {"__init__": PLUGIN, "sums": HELPERS}.items():
            for old, new in edits:
                source = source.replace(old, new)
            (folder / f"mine/{name}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        for name in ("mine", "mine.sums"):
            sys.modules.pop(name, None)
        return Catalog(importlib.import_module("mine").register_tables())

    return load


def stale(site):
    names = [spec.name for spec in site.catalog.specs if spec.public]
    return {name for name in names if site.table_status(name).gaps}


def versions(catalog):
    return {spec.name: spec.code_version for spec in catalog.specs}


def declarations(site):
    return site.query("select * from lumen.tables order by name")


def test_the_reference_spells_defaults_as_they_are():
    assert "| `BALANCE_KEY_SYMBOL` | `Balance` |" in reference_pages.settings()
    assert "| `STATE_INDEXING` | `false` |" in reference_pages.settings()


def test_a_setting_makes_exactly_its_tables_stale(site, ticks):
    site.load(ticks, 2, 8)
    site.load(ticks, 9, 9, balance_key_symbol="Bal", page_size=7)
    assert stale(site) == {"balance_changes", "balances", "contract_data", "contract_data_latest"}
    assert site.table_status("balances").gaps == Ranges([(2, 8)])
    assert "balance_changes: 7 rows" in site.command("rebuild", balance_key_symbol="Bal")
    assert (stale(site), {row["amount"] for row in site.rows("balance_changes")}) == (set(), {2})

    output = site.command("rebuild", "balances")
    assert "balance_changes is stale: BALANCE_KEY_SYMBOL changed from Bal to the default" in output
    assert "contract_data" not in output
    assert (stale(site), {row["amount"] for row in site.rows("balance_changes")}) == (set(), {1})


def test_anyones_plugin_is_versioned_by_the_settings_and_variables_that_it_reads(site, ticks, plugin, monkeypatch):
    site.catalog = plugin(installed=True)
    site.load(ticks, 2, 7)
    site.load(ticks, 8, 8, page_size=5, balance_key_symbol="Bal")
    assert stale(site) == COUNTED
    site.load(ticks, 2, 8, page_size=5)
    assert {row["n"] for row in site.rows("copied")} == {12}
    monkeypatch.setenv("OTHER_NUMBER", "31337")
    site.load(ticks, 9, 9, page_size=5)
    assert stale(site) == {"other"}
    assert "31337" not in str(declarations(site))


def test_a_setting_that_cannot_be_seen_in_the_source_is_refused(site, ticks, plugin):
    site.catalog = plugin(("settings.page_size", 'getattr(settings, "page" + "_size")'))
    assert "write `settings.page_size`" in str(site.load(ticks, 2, 2).tables["counted"].error)
    site.catalog = plugin(("settings.page_size", 'getattr(settings, "page_size")'))
    assert not site.load(ticks, 2, 2).problems


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (("n=scaled(", "n=1 + scaled("), COUNTED),
        (("n * STEP", "n + STEP"), COUNTED),
        (("STEP = 2", "STEP = 3"), COUNTED),
        (('RATES["base"] = 1', 'RATES["base"] = 2'), COUNTED),
        (("+ settings.page_size", "- settings.page_size"), COUNTED),
        (('events="tick"', 'events="tock"'), COUNTED),
        (("return counted\n", "return counted.head(1)\n"), {"copied"}),
        (("return n * STEP", "return (\n  n  # A comment.\n  * STEP\n)"), set()),
        (('"event_id"', "'event_id'"), set()),
        (("One row for each tick.", "Other words."), set()),
        (("A number.", "Other words."), set()),
        (("n: int", "n: float"), set()),
        (("UNUSED = 1", "UNUSED = 2"), set()),
        (("return 0", "return 1"), set()),
        (("import os\n", "import os, json\n"), set()),
    ],
)
def test_an_edit_changes_the_versions_of_the_tables_that_use_the_code(plugin, edit, changed):
    before, after = versions(plugin()), versions(plugin(edit))
    assert {name for name in before if before[name] != after[name]} == changed


def test_what_a_factory_gives_a_function_is_part_of_its_code(plugin):
    def made(number):
        factory = (
            "def make(n):\n"
            '    return table(name="made", columns=[Integer("n")])(lambda events: events.with_columns(n=n))\n'
            "@hookimpl\n"
        )
        return versions(plugin(("@hookimpl\n", factory), ("return [", f"return [make({number}), ")))["made"]

    assert made(1) == made(1) != made(2)


def test_released_code_goes_by_its_version_until_it_is_edited(site, ticks, plugin):
    refactoring, edit = ("n * STEP", "STEP * n"), ("n * STEP", "n + STEP")
    pin = f'fingerprint="{fingerprint_of(plugin(refactoring).appends["counted"].declared).code}", '
    steps = [
        (plugin(installed=True), set()),
        (plugin(refactoring, installed=True), set()),  # An upgrade of the package.
        (plugin(refactoring), set()),  # The same code, installed for editing.
        (plugin(refactoring, ('events="tick"', pin + 'events="tick"')), set()),
        (plugin(edit, ('events="tick"', pin + 'events="tick"')), COUNTED),
    ]
    for ledger, (site.catalog, expected) in enumerate(steps, 2):
        assert not site.load(ticks, ledger, ledger).problems
        assert stale(site) == expected, ledger
    # Releasing the edit does not make the rows from before it current.
    site.catalog = plugin(edit, installed=True)
    site.load(ticks, 7, 7)
    assert site.table_status("counted").gaps == Ranges([(2, 5)])


def test_built_in_plugins_declare_their_fingerprints():
    """If this fails, raise the version if the same ledgers now give other rows. Then write the new fingerprint."""
    assert {name: code for spec in load_catalog().specs for name, code in spec.unreleased} == {}


def test_a_fingerprint_is_the_same_in_every_version_of_python(plugin):
    """Fingerprints are stored and declared, so a change in how they are made would rebuild everyone's tables."""
    catalog = plugin(("n * STEP", 'int(f"{n:>{STEP}}")'))
    assert fingerprint_of(catalog.appends["counted"].declared).code == "ae00cde6"


def test_tables_from_before_fingerprints_stay_current(site, ticks, plugin):
    site.catalog = plugin(installed=True)
    site.load(ticks, 2, 7)
    site.query("update lumen.tables set declaration = declaration - '{settings,unreleased,fingerprints}'::text[]")
    assert {row["version"] for row in site.query("select version from lumen.coverage")} == {"1", "1.1"}
    site.catalog = plugin()
    assert not site.load(ticks, 8, 8).problems
    assert not stale(site)
    site.catalog = plugin(("STEP = 2", "STEP = 3"))
    site.load(ticks, 9, 9)
    assert stale(site) == COUNTED


def test_an_edited_file_is_rebuilt_and_commands_that_read_change_nothing(site, ticks):
    path = site.folder / "quick.py"
    site.options["plugins_dir"] = site.folder
    path.write_text(FILE.format(n=1))
    site.command("backfill", "--lake", ticks, "--from", 2, "--to", 9)
    path.write_text(FILE.format(n=2))
    before = declarations(site)
    for command in ("status", "verify", "plugins preview quick --from 2 --to 3"):
        site.command(*command.split(), balance_key_symbol="Bal")
    path.write_text(FILE.format(n=2).replace("@table(", "@table(version=2, "))
    site.command("verify")
    assert declarations(site) == before
    path.write_text(FILE.format(n=2))
    output = site.command("rebuild")
    assert "quick is stale: the code of quick was edited" in output
    assert [row["n"] for row in site.rows("quick")] == [2] * 8


@contextmanager
def following(site, rpc, **options):
    stop = threading.Event()
    with site.pipeline(rpc_url=rpc.url, start_ledger=5, poll_interval_secs=0.02, **options) as pipeline:
        thread = threading.Thread(target=Follower(pipeline, stop, lambda ledger: None).run)
        thread.start()
        try:
            yield pipeline
        finally:
            stop.set()
            thread.join()


def test_processes_with_other_settings_neither_mix_rows_nor_take_turns(site, ticks, caplog):
    chain = Chain()
    for _ in range(4):
        tick(chain)

    def advance():
        tick(chain)
        wait_until(lambda: site.value("select follower_next from lumen.progress") == chain.latest + 1)

    def amounts():
        return {row["ledger"]: row["amount"] for row in site.rows("balance_changes")}

    with DevRpc(chain) as rpc:
        with following(site, rpc, balance_key_symbol="Bal") as follower:
            advance()
            output = site.command("backfill", "--rpc", rpc.url, "--from", 2, "--to", 4, status=1)
            assert "BALANCE_KEY_SYMBOL is the default here and Bal in the database" in output
            assert (amounts(), len(site.rows("events"))) == ({5: 2, 6: 2}, 5)

            site.command("rebuild")
            rebuilt = declarations(site)
            advance()
            site.query("select pg_terminate_backend(%s)", follower.connection.info.backend_pid)
            advance()
            assert (amounts(), declarations(site)) == (dict.fromkeys(range(2, 7), 1), rebuilt)
            assert "Restart this process" in caplog.text
            assert len(site.rows("events")) == 7

        with following(site, rpc, balance_key_symbol="Bal"):
            advance()
        assert (amounts()[9], site.table_status("balances").gaps) == (2, Ranges([(2, 8)]))
