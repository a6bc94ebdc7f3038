"""What a team's assets are told about new and rewound ledgers, and the sensor that runs them."""

import random

import dagster as dg
import psycopg
import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration import LumenResource, build_changes_sensor
from lumen_etl.orchestration.process import use_settings
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.pruning import erase, prune
from tests.support.example_tables import ALL_TABLES
from tests.support.feeds import LAST, A, B, lean

ROWS = "select ledger, position, contract_id, amount from transfers where ledger between %s and %s"


class Copy:
    """A reader that keeps a copy of some rows, in the way that the guide describes."""

    def __init__(self, tables=("transfers",), query=ROWS):
        self.tables, self.query, self.rows, self.cursor = tables, query, [], None

    def update(self):
        with LumenResource().changes(self.tables, self.cursor) as changes:
            self.rows = [row for row in self.rows if not changes.rewound.span_of(row[0])]
            for span in changes.new:
                self.rows += changes.connection.execute(self.query, span).fetchall()
            self.cursor = changes.cursor
        return str(changes.new or ""), str(changes.rewound or ""), str(changes.missed or "")


def stored_rows(site, query=ROWS):
    with connect(site.url) as connection:
        return sorted(connection.execute(query, ALL_LEDGERS))


def prune_below(site, floor):
    with connect(site.url) as connection:
        prune(connection, floor, 20)


@pytest.fixture
def site(site):
    use_settings(site.settings())
    return lean(site)


def test_new_older_rewound_pruned_and_reset_ledgers(site, moves_lake, changed_lake):
    copy = Copy()
    site.load(moves_lake, 25, 45)
    assert copy.update() == ("25-45", "", "")
    assert copy.update() == ("", "", "")
    site.load(moves_lake, 46, 50)
    site.load(moves_lake, 10, 19)
    assert copy.update() == (str(Ranges([(10, 19), (46, 50)])), "", "")
    site.load(moves_lake, 25, 50, force=True)
    assert copy.update() == ("", "", "")
    site.load(changed_lake, 40, 50, force=True)
    assert copy.update() == ("45", "45", "")
    assert sorted(copy.rows) == (before_pruning := stored_rows(site))

    site.load(changed_lake, 27, 27, force=True)
    site.load(moves_lake, 5, 6)
    prune_below(site, 30)
    assert copy.update() == ("", "", str(Ranges([(5, 6), (27, 27)])))
    assert copy.update() == ("", "", "")
    # One contract's rows cannot replace those of all the contracts.
    site.load(moves_lake, 10, 12, contracts=[A])
    assert copy.update() == ("", "", "10-12")
    assert sorted(copy.rows) == before_pruning
    site.load(moves_lake, 15, 16)
    assert copy.update() == ("15-16", "15-16", "")

    with connect(site.url) as connection:
        erase(connection)
    site.load(changed_lake, 44, 46)
    assert copy.update() == ("44-46", str(ALL_LEDGERS), "")
    assert sorted(copy.rows) == stored_rows(site)


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_equals_the_tables_after_random_operations(site, moves_lake, changed_lake, seed):
    chance = random.Random(seed)
    join = """select ledger, t.position, amount, e.value from transfers t join events e using (ledger, position)
              where ledger between %s and %s"""
    transactions = "select ledger, position, tx_hash from transactions where ledger between %s and %s"
    copies = [Copy(), Copy(["events", "transfers"], join), Copy(["transactions"], transactions)]
    site.load(moves_lake, 30, 33, contracts=[A])
    for _ in range(14):
        first = chance.randint(20, 50)
        lake, last = chance.choice([moves_lake, changed_lake]), min(first + chance.randint(0, 15), LAST)
        match chance.choice(["load"] * 4 + ["events only"] * 2 + ["rebuild"] * 2 + ["reset"]):
            case "load":
                site.load(lake, first, last, contracts=chance.choice([[], [A], [B]]), force=chance.random() < 0.5)
            case "events only":
                site.load(lake, first, last, tables=["events"], force=True)
            case "rebuild":
                site.load(lake, *ALL_LEDGERS, tables=["transfers"])
            case "reset":
                with connect(site.url) as connection:
                    erase(connection)
        for copy in chance.sample(copies, 2):
            copy.update()
            assert sorted(copy.rows) == stored_rows(site, copy.query)


def test_rows_are_read_as_they_were_when_the_cursor_was_made(site, moves_lake, changed_lake):
    site.load(moves_lake, 20, 45)
    before = stored_rows(site)
    with LumenResource().changes(["transfers"], None) as changes:
        site.load(changed_lake, 20, 50, force=True)
        with pytest.raises(psycopg.errors.LockNotAvailable):
            prune_below(site, 40)
        assert sorted(changes.connection.execute(ROWS, ALL_LEDGERS)) == before
    with LumenResource().changes(["transfers"], changes.cursor) as changes:
        assert changes.rewound == Ranges([(27, 31), (45, 45)])


def test_wrong_tables_and_cursors_are_explained(site, new_site, lake):
    site.install(*ALL_TABLES)
    site.load(lake, 2, 5)
    other = new_site()
    other.load(lake, 2, 3)
    foreign = other.value("select next_cursor from lumen.ledger_changes('{events}', null)")
    for tables, cursor, message in [
        (["transfer"], None, "no table named 'transfer'"),
        ("transfers", None, "as a list"),
        (["last_receipts"], None, "only the newest row of each key"),
        (["events"], "nonsense", "not a cursor"),
        (["events"], "{}", "not a cursor"),
        (["events"], foreign, "from another database"),
    ]:
        with pytest.raises(ConfigError, match=message), LumenResource().changes(tables, cursor):
            pass


def test_a_reader_needs_no_grant_on_the_bookkeeping(site, moves_lake):
    site.load(moves_lake, 2, 5)
    with connect(site.url) as connection, connection.transaction(force_rollback=True):
        connection.execute("create role analyst; grant usage on schema lumen to analyst; set local role analyst")
        query = "select new_ledgers::text from lumen.ledger_changes('{transfers}', null)"
        assert connection.execute(query).fetchall() == [("{[2,6)}",)]


def test_the_sensor_launches_a_run_only_when_there_is_work(site, moves_lake, changed_lake):
    is_broken = False

    @dg.asset
    def report():
        assert not is_broken

    sensor = build_changes_sensor("on_transfers", tables=["transfers"], target=[report])
    definitions, cursor = dg.Definitions(assets=[report], sensors=[sensor]), None
    with dg.instance_for_test(overrides={"telemetry": {"enabled": False}}) as instance:

        def tick():
            nonlocal cursor
            context = dg.build_sensor_context(instance, cursor, definitions=definitions)
            result = sensor.evaluate_tick(context)
            cursor = result.cursor
            return result.run_requests

        def run(requests):
            (request,) = requests
            return dg.materialize([report], instance=instance, tags=request.tags, raise_on_error=False).success

        assert not tick()
        site.load(moves_lake, 40, 45)
        assert run(tick())
        assert not tick()
        site.load(changed_lake, 45, 45, force=True)
        is_broken = True
        assert not run(tick())
        is_broken = False
        requests = tick()
        assert run(requests)
        assert not tick()

        waiting = instance.add_run(dg.DagsterRun("job", tags=requests[0].tags))
        site.load(moves_lake, 10, 12)
        assert not tick()
        instance.report_run_canceled(waiting)
        assert run(tick())
