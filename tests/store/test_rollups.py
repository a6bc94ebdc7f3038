"""Rollups equal plain SQL over their tables after any order of writes, kills and pruning, and say what they lack."""

import itertools
import random
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from lumen_api.queries import stats
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.table_choice import job_for
from lumen_etl.pipeline.verify.verifier import Verifier
from lumen_etl.plugin import Amount, Count, First, Float, Last, Max, Min, Sum, rollup, view
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.read.totals import TotalsQuery
from lumen_etl.store.retention.policy import Retention
from lumen_etl.store.rollups import locking, writing
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.testing import Chain, account, burn, call, contract, mint, rows_of, transfer, write_lake
from lumen_plugins.stats import call_stats, token_stats
from lumen_plugins.transfers import transfers
from tests.support.harness import walk
from tests.support.rollups import miscounted_rollups

LAST = 79
TOKENS = [contract(name) for name in "abc"]
PEOPLE = [account(name) for name in "xyz"]
AMOUNTS = [1, 7, 250, 2**100, 2**127 - 1]
MEASURES = [
    Count("moves"),
    Sum("total", "amount"),
    Sum("minted", "amount", where={"kind": "mint"}),
    Min("least", "amount"),
    Max("most", "amount"),
    First("first_payer", "from_addr"),
    Last("last_mint", "amount", where={"kind": "mint"}),
]
received = rollup("received", of=transfers, by="to_addr", measures=MEASURES)
flows = rollup("flows", of=transfers, by="kind", every="minute", measures=MEASURES)
TABLES = transfers, token_stats, received, flows


def lake_of(folder, changed=()):
    """Ledgers 2 to LAST, which span three days in bursts. Only those in `changed` differ between two lakes."""
    chain = Chain()
    for ledger in range(2, LAST + 1):
        rng, moves = random.Random(ledger + 1000 * (ledger in changed)), []
        for _ in range(rng.randrange(5)):
            token, amount, (payer, payee) = rng.choice(TOKENS), rng.choice(AMOUNTS), rng.sample(PEOPLE, 2)
            choices = transfer(token, payer, payee, amount), mint(token, payee, amount), burn(token, payer, amount)
            moves.append(rng.choice(choices))
        chain._genesis_time += 25_000 * (ledger % 9 == 0)
        chain.close(*moves)
    return write_lake(chain, folder)


@pytest.fixture(scope="module")
def lakes(tmp_path_factory):
    return [lake_of(tmp_path_factory.mktemp("lake"), changed) for changed in ((), range(3, LAST, 4))]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(writing, "PARTS_PER_STEP", 6)


class KilledError(Exception):
    pass


@contextmanager
def killed_at_step(number):
    """Ends the block, as a kill would, just before a rollup's step with this number commits."""
    step, numbers = locking.step, itertools.count()

    @contextmanager
    def dying(connection, spec):
        with step(connection, spec):
            yield
            if next(numbers) == number:
                raise KilledError

    with pytest.MonkeyPatch.context() as patch, suppress(KilledError):
        patch.setattr(locking, "step", dying)
        yield


def prune(site, ledgers_kept):
    with site.pipeline() as pipeline:
        retention = Retention(ledgers_kept, 20, rollups=list(site.catalog.rollups.values()))
        retention.enforce(pipeline.prepare_database(), LAST)


def totals(site):
    return {table.name: sorted(site.rows(table.name), key=repr) for table in TABLES[1:]}


@pytest.mark.parametrize("seed", range(4))
def test_rollups_equal_plain_sql_after_any_order_of_writes_and_kills(site, lakes, seed):
    rng = random.Random(seed)
    site.install(*TABLES[: 2 + seed % 3])
    for number in range(10):
        first = rng.randrange(2, LAST)
        last, contracts = min(first + rng.choice([0, 3, 30]), LAST), rng.sample(TOKENS, rng.randrange(3))
        lake = rng.choice([*lakes, *lakes, None])  # Without one, the table is rebuilt.
        if number == 4:
            site.install(*TABLES)
        with killed_at_step(rng.randrange(6)):
            tables = None if lake else ["transfers"]
            site.load(lake, first, last, contracts=contracts, force=rng.random() < 0.7, tables=tables)
        if not site.query("table lumen.unmerged"):
            assert not miscounted_rollups(site.url)
    site.load(None, 2, LAST, tables=["transfers"])
    assert not site.query("table lumen.unmerged")
    assert not miscounted_rollups(site.url)
    assert site.value("select max(total) from received") > 2**128


def test_totals_outlive_retention_and_pruned_ledgers_never_count_twice(new_site, site, lakes, tmp_path):
    site.install(*TABLES)
    site.load(lakes[0], 2, LAST, contracts=TOKENS[:2])
    before = totals(site)
    prune(site, 10)
    assert site.value("select min(ledger) from transfers") >= 70
    assert totals(site) == before
    site.load(lakes[0], 10, 30, contracts=TOKENS[:1])
    assert totals(site) == before

    # Another contract's pruned ledgers are added, and a rewind beside the floor keeps what lies below it.
    site.load(lakes[0], 2, LAST, contracts=TOKENS[2:])
    site.load(lakes[1], 70, LAST, force=True)
    prune(site, 10)
    # A segment that is stored in whole again is counted again.
    site.load(lakes[1], 40, 59)
    prune(site, 10)
    unpruned = new_site()
    unpruned.install(*TABLES)
    changed = [ledger for ledger in range(3, LAST, 4) if 40 <= ledger < 60 or ledger >= 70]
    unpruned.load(lake_of(tmp_path, changed), 2, LAST)
    assert totals(site) == totals(unpruned)
    assert not miscounted_rollups(unpruned.url)


def test_a_changed_rollup_is_counted_from_stored_rows_while_readers_see_the_old_totals(site, lakes):
    def by_kind(*measures, **options):
        return rollup("by_kind", of=transfers, **{"by": "kind"} | options, measures=measures)

    def rebuild():
        return site.load(None, 2, LAST, tables=["transfers"])

    site.install(transfers, by_kind(Count("moves")))
    site.load(lakes[0], 2, LAST)
    site.query("create view mine as select kind, moves from by_kind order by 1")
    moves, everything = site.query("table mine"), site.value("select sum(amount) from transfers where ledger >= 20")
    prune(site, 60)

    site.install(transfers, by_kind(Count("moves"), Sum("total", "amount")))
    with killed_at_step(2):
        rebuild()
    assert site.query("table mine") == moves
    assert site.table_status("by_kind").gaps == Ranges([(20, 59)])
    prune(site, 20)  # This waits for the rollup.
    assert site.value("select min(ledger) from transfers") < 40
    rebuild()
    assert (site.query("table mine"), site.value("select sum(total) from by_kind")) == (moves, everything)

    # Totals of pruned ledgers cannot move to another key, so those ledgers count again when they come back.
    site.install(transfers, by_kind(Count("moves"), Max("total", "amount"), every="hour"))
    site.load(lakes[0], 2, LAST)
    assert not miscounted_rollups(site.url)
    assert site.value("select sum(moves) from mine") == sum(row["moves"] for row in moves)


def test_a_list_of_totals_is_complete_only_if_they_count_every_ledger(site, lakes):
    def completeness(*paths):
        return [api.get(path).headers["x-lumen-complete"] for path in paths]

    shown = view("shown", "select * from received", of=received, columns=[Amount("total")])
    site.install(*TABLES, shown)
    site.load(lakes[0], 2, 9, contracts=TOKENS[:1])
    site.load(lakes[0], 12, LAST)
    site.load(lakes[0], 10, 11, contracts=TOKENS[:1])
    last_day = f"{site.value('select max(bucket) from token_stats').astimezone(UTC):%FT%TZ}"
    assert site.value("select min(ledger) from transfers where ledger_closed_at >= %s", last_day) < 70
    whole = (
        f"/tokens/{TOKENS[0]}/stats",
        f"/tables/token_stats?contract_id={TOKENS[0]}",
        f"/tokens/{TOKENS[1]}/stats?since={last_day}",
        f"/tables/token_stats?min_bucket={last_day}",
    )
    partial = (
        f"/tokens/{TOKENS[1]}/stats",
        "/tables/received?from_ledger=70",
        f"/tables/received?contract_id={TOKENS[0]}",
        "/tables/shown?from_ledger=70",
        "/tables/token_stats?min_bucket=2100-01-01T00:00:00Z",
    )
    with site.api() as api:
        for ledgers_kept in (LAST, 10):
            prune(site, ledgers_kept)
            assert completeness(*whole, *partial) == ["true"] * len(whole) + ["false"] * len(partial)

        site.load(lakes[0], 2, LAST)
        prune(site, 10)
        assert completeness("/tables/received", "/tables/shown") == ["true", "true"]
        site.install(transfers, rollup("received", of=transfers, by="to_addr", measures=[*MEASURES, Count("later")]))
        site.load(None, 70, LAST, tables=["transfers"])
        assert "dropped ledgers 2-69 before a measure" in api.get("/tables/received").headers["x-lumen-hint"]
        assert completeness("/tables/received", "/tables/shown") == ["false", "false"]
        site.load(lakes[0], 2, LAST)
        assert not site.query("select from received where later <> moves")
        assert completeness("/tables/received", "/tables/shown") == ["true", "true"]


def test_a_failing_rollup_holds_back_nothing_else(site, lakes):
    def narrow(rows):
        return rows.with_columns(small=pl.col("amount").cast(pl.Int64))

    strict = rollup(
        "strict", of=transfers, by="kind", prepare=narrow, adds=[Amount("small")], measures=[Sum("total", "small")]
    )
    site.install(*TABLES, strict)
    (problem,) = site.load(lakes[0], 2, 19).problems
    assert "strict failed in ledgers" in str(problem)
    assert f"{__file__}, line" in str(problem)
    assert [bool(site.table_status(name).gaps) for name in ("transfers", "flows", "strict")] == [False, False, True]

    # Once its plugin is gone, its queue stays short and retention does not wait for it.
    site.install(*TABLES)
    for ledger in range(20, 24):
        assert not site.load(lakes[0], ledger, ledger).problems
    assert site.value("select count(*) from lumen.unmerged") == 2
    prune(site, 60)
    assert site.value("select min(ledger) from transfers") >= 20


def test_call_stats_have_their_fees_whichever_table_is_stored_first(site, lake):
    site.install(call_stats)
    with site.pipeline(lake_url=str(lake)) as pipeline:
        for first, last, table in ((2, 9, "calls"), (2, 15, "transactions"), (10, 19, "calls")):
            job = job_for(site.catalog, pipeline.sources, Scope(Span(first, last)), [table])
            assert not pipeline.run(job).problems
    paid = "select sum(fee_charged) from calls join transactions using (tx_hash) where depth = 0"
    assert site.value("select sum(fees) from call_stats") == site.value(paid) > 0
    assert site.value("select sum(calls) from call_stats") == site.value("select count(*) from calls")


def test_call_stats_without_diagnostics_are_not_complete(site, tmp_path):
    chain = Chain(diagnostics=False)
    chain.close(call(TOKENS[0], "pay", calls=[call(TOKENS[1], "transfer")]))
    site.install(call_stats)
    site.load(write_lake(chain, tmp_path), 2, 2)
    with site.api() as api:
        for path in (f"/contracts/{TOKENS[1]}/call-stats", "/busiest/contracts", "/tables/call_stats"):
            headers = api.get(path).headers
            assert (headers["x-lumen-complete"], "no diagnostic events" in headers["x-lumen-hint"]) == ("false", True)


def test_verify_finds_and_repairs_wrong_totals(site, lakes):
    site.install(*TABLES)
    site.load(lakes[0], 2, 19)
    for damage in (
        "update lumen_rows.received set total = total + 1",
        'delete from lumen_rows."flows:coarse"',
        'update lumen_rows."flows:parts" set moves = 9',
    ):
        site.query(damage)
        with site.pipeline(lake_url=str(lakes[0])) as pipeline:
            pipeline.prepare_database()
            verifier = Verifier(pipeline, against_chain=False)
            found = verifier.check(Span(0, 19))
            assert [name for name, _ in found.by_table] == ["received" if "received" in damage else "flows"]
            verifier.repair(found)
            assert not verifier.check(Span(0, 19)).by_table
        assert not miscounted_rollups(site.url)


@pytest.fixture(scope="module")
def served(new_site, lakes):
    site = new_site()
    site.install(*TABLES)
    site.load(lakes[0], 2, LAST)
    with site.api() as api:
        yield site, api


def test_a_rollup_is_served_as_a_table(served):
    site, api = served
    expected = site.query(
        """select count(*) filter (where kind = 'transfer') as transfers, sum(amount) filter (where kind = 'mint')::text
           as minted from transfers where contract_id = %s group by date_trunc('day', ledger_closed_at, 'UTC')
           order by date_trunc('day', ledger_closed_at, 'UTC')""",
        TOKENS[0],
    )
    expected = [row | {"minted": row["minted"] or "0"} for row in expected]
    rows = walk(api, "/tables/token_stats", contract_id=TOKENS[0], limit=2)
    assert [{name: row[name] for name in ("transfers", "minted")} for row in rows] == expected
    query = f'{{ tokenStats(contractId: "{TOKENS[0]}") {{ edges {{ node {{ transfers minted }} }} }} }}'
    edges = api.post("/graphql", json={"query": query}).json()["data"]["tokenStats"]["edges"]
    assert [edge["node"] for edge in edges] == expected
    kinds = {table["name"]: table["kind"] for table in api.get("/v1/tables").json()["tables"]}
    assert (kinds["flows"], "_event_counts" in kinds) == ("rollup", False)


@pytest.mark.parametrize("every", [None, "minute", "hour", "day", "month", timedelta(minutes=45), timedelta(hours=6)])
def test_a_rollup_is_read_by_any_longer_period(served, every):
    site, _ = served
    times = [row["ledger_closed_at"] for row in site.rows("transfers")]

    def start_of(time, period=every or "minute"):
        if period == "month":
            return time.replace(day=1, hour=0, minute=0, second=0)
        length = period if isinstance(period, timedelta) else timedelta(**{f"{period}s": 1})
        return time - (time - datetime(1970, 1, 1, tzinfo=UTC)) % length

    for since, until in ((times[20], times[-20]), (start_of(times[40], "hour"), None)):
        groups = defaultdict(list)
        for row in site.rows("transfers"):
            start = start_of(row["ledger_closed_at"])
            if row["kind"] != "burn" and start_of(since) <= start <= start_of(until or times[-1]):
                groups[every and start].append(row)
        with connect(site.url) as connection:
            spec, kinds = declared_tables(connection)["flows"], {"kind": ["mint", "transfer"]}
            found = TotalsQuery(spec, (), every, since, until, kinds).fetch(connection)
        assert [(row.get("bucket"), row["moves"], int(row["total"]), row["first_payer"]) for row in found] == [
            (
                start,
                len(rows),
                sum(int(row["amount"]) for row in rows),
                next(filter(None, (row["from_addr"] for row in rows)), None),
            )
            for start, rows in reversed(groups.items())
        ]


@pytest.mark.parametrize(("resolution", "unit"), [("1h", "hour"), ("1d", "day"), ("1w", "week")])
def test_stats_from_the_rollup_equal_a_count_of_the_events(served, monkeypatch, resolution, unit):
    site, api = served
    path, parameters = f"/contracts/{TOKENS[0]}/stats", {"resolution": resolution, "group_by": "event_name"}

    def counted(first, last):
        rows = site.query(
            """select date_trunc(%s, ledger_closed_at at time zone 'UTC') || '+00' as bucket, event_name from events
               where contract_id = %s and ledger between %s and %s""",
            *(unit, TOKENS[0], first, last),
        )
        return Counter((row["bucket"], row["event_name"]) for row in rows)

    def served_counts(**bounds):
        body = api.get(path, params=parameters | bounds).raise_for_status().json()
        counts = Counter({(row["bucket"], n): c for row in body["data"] for n, c in row["breakdown"].items()})
        return counts + served_counts(**bounds | {"to_ledger": body["next_to_ledger"]}) if body["has_more"] else counts

    for max_buckets in (10_000, 2):
        monkeypatch.setattr(stats, "MAX_BUCKETS", max_buckets)
        for first, last in ((5, 70), (18, 62), (30, 33)):
            assert served_counts(from_ledger=first, to_ledger=last) == counted(first, last)
        assert served_counts() == counted(2, LAST)
    monkeypatch.setattr(stats, "MAX_BUCKETS", 10_000)
    monkeypatch.setattr(stats, "_count", None)  # With no bounds, no event is read.
    assert served_counts() == counted(2, LAST)


def test_rows_of_gives_a_rollups_totals_exactly():
    def priced(rows):
        return rows.filter(pl.col("kind") != "burn").with_columns(size=pl.col("amount").cast(pl.Float64))

    measures = [*MEASURES[:2], Min("least", "size"), Last("payee", "to_addr")]
    sizes = rollup("sizes", of="transfers", every="day", prepare=priced, adds=[Float("size")], measures=measures)
    huge, (x, y, _) = 2**127 - 1, PEOPLE
    moves = mint(TOKENS[0], x, huge), mint(TOKENS[1], x, huge), burn(TOKENS[0], x, 1), transfer(TOKENS[0], x, y, 5)
    day = datetime(2027, 1, 15, tzinfo=UTC)
    assert rows_of(sizes, *moves) == [{"bucket": day, "moves": 3, "total": 2 * huge + 5, "least": 5.0, "payee": y}]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"of": "nothing"}, "there is no append table nothing"),
        ({"by": ()}, "it needs `by`, `every` or both"),
        ({"by": "payer"}, "there is no stored column payer"),
        ({"by": "amount"}, "it cannot be grouped by the amount column"),
        ({"every": "week"}, "`every` is minute, hour, day or None"),
        ({"measures": []}, "it needs measures"),
        ({"measures": [Sum("total", "kind")]}, "total cannot be the sum of the text column kind"),
        ({"measures": [Count("kind")]}, "the column kind is declared twice"),
        ({"measures": Sum("alone", "kind")}, "alone cannot be the sum"),
        ({"where": {"kind": 1}}, "`where` cannot compare the text column kind"),
        ({"adds": [Float("price")]}, "`adds` needs a `prepare` function"),
        ({"prepare": lambda rows, calls: rows}, "`prepare` cannot take calls"),
        ({"indexes": ["bucket"]}, "must name some of its columns"),
    ],
)
def test_a_wrong_declaration_says_what_to_change(options, problem):
    with pytest.raises(PluginError, match=problem):
        Catalog([transfers, rollup("wrong", **{"of": transfers, "by": "kind", "measures": [Count("n")]} | options)])


def test_the_commands_take_a_rollups_name(site, lake):
    site.load(lake, 2, 19)
    calls = site.value("select count(distinct (contract_id, function)) from calls")
    shown = site.command("plugins", "preview", "call_stats", "--from", 2, "--to", 19)
    assert f"call_stats: {calls} rows, counting only ledgers 2-19" in shown
    tokens = site.value("select count(distinct contract_id) from transfers")
    assert f"token_stats: {tokens} rows" in site.command("plugins", "preview", "token_stats", "--from", 2, "--to", 19)
    assert "up to date now" in site.command("rebuild", "call_stats", "--force")
    assert not miscounted_rollups(site.url)
    site.command("dump", "token_stats", "--out", site.folder / "dumps")
    assert len(pl.read_parquet(site.folder / "dumps/token_stats/*.parquet")) == tokens
