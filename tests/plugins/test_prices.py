"""Candles, prices and the routes of statistics, against sums and fractions that are worked out here."""

import random
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import pytest
from stellar_sdk import StrKey, scval

from lumen_etl.testing import Chain, account, contract, event, instance, write_lake
from lumen_plugins.pairs import in_order
from lumen_plugins.protocols import aquarius, soroswap
from tests.support.candles import Fill, assert_same_candles, candles_of
from tests.support.harness import failure, walk

# The order of these two by their bytes is not that of their text.
BASE, QUOTE = next(
    pair
    for pair in (sorted((contract("coin"), contract(f"cash {n}")), key=StrKey.decode_contract) for n in range(999))
    if pair[0] > pair[1]
)
POOL, PAIR, FAKE, NAMELESS = map(contract, ("pool", "pair", "fake", "nameless"))
DECIMALS, TRADER, LAST = {BASE: 6, QUOTE: 18}, account("trader"), 59


def swap_event(pool, sold, sold_amount, bought_amount):
    if pool != PAIR:
        bought = QUOTE if sold == BASE else BASE
        return event(pool, ["trade", sold, bought, TRADER], [sold_amount, bought_amount, 0])
    amounts = [sold_amount, 0, 0, bought_amount] if sold == BASE else [0, bought_amount, sold_amount, 0]
    fields = dict(zip(["amount_0_in", "amount_0_out", "amount_1_in", "amount_1_out"], amounts, strict=True))
    return event(PAIR, [scval.to_string("SoroswapPair"), "swap"], fields | {"to": TRADER})


def token(address):
    text = scval.to_string("T")
    return instance(
        address, b"\1" * 32, {"METADATA": {"decimal": scval.to_uint32(DECIMALS[address]), "name": text, "symbol": text}}
    )


@pytest.fixture(scope="module")
def market(new_site):
    """The site, its API, the fills that count, and the reply from before the pools were known to be real.

    Ledger 2 verifies two of the three pools, and tells the tokens of the Soroswap pair. It is loaded last.
    """
    site, rng, chain, swaps = new_site(), random.Random(1), Chain(), []
    chain.close(
        event(aquarius.ROUTER, ["add_pool", [BASE, QUOTE]], [POOL]),
        event(soroswap.FACTORY, [scval.to_string("SoroswapFactory"), "new_pair"], {"pair": PAIR}),
        instance(PAIR, b"\2" * 32, {scval.to_uint32(0): BASE, scval.to_uint32(1): QUOTE}),
    )
    chain.close(token(BASE), token(QUOTE), event(POOL, ["trade", BASE, NAMELESS, TRADER], [5_000, 5_000, 0]))
    while chain.latest < LAST:
        amounts = [rng.choice([999, 1_000, rng.randrange(10**9), 2**126 + rng.randrange(10**30)]) for _ in range(6)]
        made = [(rng.choice([POOL, PAIR, FAKE]), rng.choice([BASE, QUOTE]), *amounts[n : n + 2]) for n in (0, 2, 4)]
        chain.close(*(swap_event(*each) for each in made))
        swaps += [(chain.latest, *each) for each in made]
    lake = write_lake(chain, site.folder / "lake")
    site.load(lake, 30, LAST)
    site.load(lake, 3, 29)
    with site.api() as api:
        unverified = api.get(f"/tokens/{BASE}/candles?quote={QUOTE}")
        site.load(lake, 2, 2)
        times = {row["ledger"]: row["closed_at"] for row in site.query("select * from ledgers")}
        fills = [
            Fill(times[ledger], sold, QUOTE if sold == BASE else BASE, *amounts)
            for ledger, pool, sold, *amounts in swaps
            if pool != FAKE
        ]
        yield site, api, fills, unverified


def test_a_pair_is_ordered_by_bytes():
    assert in_order(QUOTE, BASE) == in_order(BASE, QUOTE) == (BASE, QUOTE)


def test_the_view_has_the_swaps_of_pools_that_were_verified_later(market):
    _, api, fills, unverified = market
    assert (unverified.json()["data"], unverified.headers["x-lumen-complete"]) == ([], "true")
    rows = walk(api, "/tables/candles", base_token=BASE, quote_token=QUOTE, limit=2)
    expected = candles_of(fills, BASE, QUOTE, timedelta(minutes=1))
    assert len(expected) > 3
    assert_same_candles([row | {"time": row["bucket"]} for row in rows], expected)
    assert walk(api, "/tables/candles", base_token=BASE, quote_token=QUOTE, order="desc", limit=2) == rows[::-1]


@pytest.mark.parametrize(("resolution", "minutes"), [("1m", 1), ("2m", 2), ("1h", 60), ("4h", 240), ("1d", 1_440)])
@pytest.mark.parametrize(("priced", "quote"), [(BASE, QUOTE), (QUOTE, BASE)])
def test_candles_merge_to_any_resolution(market, resolution, minutes, priced, quote):
    _, api, fills, _ = market
    found = api.get(f"/tokens/{priced}/candles", params={"resolution": resolution}).raise_for_status().json()
    assert (found["base"], found["quote"], found["scaled"]) == (priced, quote, True)
    scale = Fraction(10 ** DECIMALS[priced], 10 ** DECIMALS[quote])
    assert_same_candles(found["data"], candles_of(fills, priced, quote, timedelta(minutes=minutes), scale))


def test_the_bounds_of_a_chart(market):
    _, api, _, _ = market

    def chart(**query):
        return api.get(f"/tokens/{BASE}/candles", params={"resolution": "1m", "quote": QUOTE} | query)

    every = chart().json()["data"]
    assert chart(limit=2).json()["data"] == every[-2:]
    middle = chart(since=every[1]["time"].replace(":00Z", ":30Z"), until=every[2]["time"])
    assert (middle.json()["data"], middle.headers["x-lumen-complete"]) == (every[1:3], "true")
    for resolution in ("1w", "1M", "9999d"):
        assert sum(row["trades"] for row in chart(resolution=resolution).json()["data"]) == sum(
            r["trades"] for r in every
        )
    assert (
        chart(since="9999-01-01T00:00:00Z").json()["data"] == chart(until="0001-01-01T00:00:00Z").json()["data"] == []
    )
    for wrong in ({"resolution": "0m"}, {"resolution": "2w"}, {"quote": BASE}, {"since": "2001-01-01T00:00:00Z"}):
        assert failure(chart(**wrong)) == (400, "bad_request"), wrong


def test_a_tokens_price(market):
    _, api, fills, _ = market
    close = candles_of(fills, QUOTE, BASE, timedelta(minutes=1), Fraction(10**12))[-1]["close"]
    found = api.get(f"/tokens/{QUOTE}", params={"quote": BASE}).json()
    assert (found["price"], found["quote"]) == (pytest.approx(float(close), rel=1e-12, abs=0), BASE)
    assert "price" not in found["unknown"]
    assert api.get(f"/tokens/{QUOTE}").json() == found
    for quote, reason in ((NAMELESS, "decimals"), (FAKE, "no trade")):
        found = api.get(f"/tokens/{BASE}", params={"quote": quote}).json()
        assert found["price"] is None
        assert reason in found["unknown"]["price"]
    traded = sum(min(fill.sell_amount, fill.buy_amount) >= 1_000 for fill in fills)
    markets = api.get(f"/tokens/{BASE}/markets").json()["data"]
    assert [(row["contract_id"], row["trades"]) for row in markets] == [(QUOTE, traded), (NAMELESS, 1)]


def test_the_busiest_pools(market):
    site, api, _, _ = market
    counted = site.query(
        """select contract_id, count(*) as swaps, %s as base_token, %s as quote_token, verified from swaps
           where least(sell_amount, buy_amount) >= 1000 group by 1, verified order by 2 desc, 1""",
        BASE,
        QUOTE,
    )
    assert api.get("/busiest/pools").json()["data"] == counted


def test_the_routes_of_statistics(showcase):
    site, _ = showcase
    tokens = site.query(
        """select contract_id, count(*) as transfers, sum(amount)::text as volume from transfers where kind = 'transfer'
           group by 1 order by 2 desc, 1 limit 3"""
    )
    contracts = site.query("select contract_id, count(*) as calls from calls group by 1 order by 2 desc, 1 limit 3")
    token, callee = tokens[0]["contract_id"], contracts[0]["contract_id"]
    functions = "select function, count(*) as calls from calls where contract_id = %s group by 1 order by 2 desc, 1"

    def like(rows, expected):
        return [{name: row[name] for name in expected[0]} for row in rows] == expected

    with site.api() as api:
        assert like(api.get("/busiest/tokens?limit=3").json()["data"], tokens)
        assert like(api.get("/busiest/contracts?limit=3").json()["data"], contracts)
        days = api.get(f"/tokens/{token}/stats").json()["data"]
        assert sum(int(day["volume"]) for day in days) == int(tokens[0]["volume"])
        assert (
            days[0]["day"]
            == site.value("select min(ledger_closed_at) from transfers").astimezone(UTC).date().isoformat()
        )
        later = (datetime.fromisoformat(days[-1]["day"]) + timedelta(days=1)).isoformat() + "Z"
        assert api.get(f"/tokens/{token}/stats", params={"since": later}).json()["data"] == []
        called = api.get(f"/contracts/{callee}/call-stats").json()
        assert like(called["data"], site.query(functions, callee))
        assert sum(day["calls"] for day in called["days"]) == contracts[0]["calls"]


def test_a_database_without_tables_has_empty_answers(site):
    paths = [f"/tokens/{BASE}/{name}" for name in ("candles", f"candles?quote={QUOTE}", "markets", "stats")]
    paths += [f"/contracts/{BASE}/call-stats", "/busiest/tokens", "/busiest/pools", "/busiest/contracts"]
    with site.api() as api:
        assert [api.get(path).json()["data"] for path in paths] == [[]] * len(paths)
