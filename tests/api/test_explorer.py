"""The explorer's pages in Chromium, on the demo's contracts and on recorded mainnet ledgers."""

import json
import re
from collections import Counter
from decimal import Decimal

import pytest
from playwright.sync_api import expect
from stellar_sdk import scval

from lumen_etl.plugin.api import format_amount, format_number
from lumen_etl.testing import Chain, contract, event, write_lake
from lumen_etl.testing.economy import USERS
from lumen_etl.testing.showcase import BADGES, COIN, PAIR
from tests.real_data.test_cases import cases, chain_of
from tests.real_data.test_real_data import FIRST, LAST, MAINNET, recorded_sample
from tests.real_data.test_stored_details import USDC
from tests.support.harness import MARKUP, browser
from tests.support.visits import Visit

XLM = MAINNET.asset_contract("native")
AQUARIUS_POOL = "CA6PUJLBYKZKUEKLZJMKBZLEKP2OTHANDEOWSFF44FTSYLKQPIICCJBE"
SOROSWAP_PAIR = "CAM7DY53G63XA4AJRS24Z6VFYAFSSF76C3RZ45BE5YU3FQS5255OOABP"
FARM = "CDL74RF5BLYR2YBLCCI7F5FB6TPSCLKEJUBSD2RSVWZ4YHF3VMFAIGWA"
SCRIPT = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def first_page():
    with browser() as page:
        yield page


@pytest.fixture
def visit_of(first_page):
    """Gives a function that starts a visit. Every visit has the same tab, so that the browser keeps its scripts."""
    visits = []
    yield lambda api, path="": visits.append(Visit(first_page, api.base_url, path)) or visits[-1]
    for visit in visits:
        visit.end()


@pytest.fixture(scope="module")
def demo(showcase):
    with showcase[0].api() as api:
        yield showcase[0], api


@pytest.fixture(scope="module")
def real(new_site, real_data):
    site = new_site()
    site.load(write_lake(recorded_sample(real_data), site.folder / "lake"), FIRST, LAST)
    with site.api() as api:
        yield site, api


def in_tokens(units, decimals=7):
    return f"{Decimal(units).scaleb(-decimals).normalize():,f}"


def column(visit, selector):
    """Returns the text of one cell of each row, from this page of a list to its last."""
    found = visit.texts(f"tbody {selector}")
    while (older := visit.page.locator("[rel=next]")).is_visible():
        visit.click(older.inner_text())
        found += visit.texts(f"tbody {selector}")
    return found


def hover(visit, chart, index):
    """Moves the pointer to one of a chart's points, by the chart's own scale."""
    plot = visit.page.locator("[data-chart]").nth(chart)
    locate = "(plot, index) => plot._fullLayout.xaxis.d2p(plot.data[0].x.at(index)) + plot._fullLayout.xaxis._offset"
    plot.hover(position={"x": plot.evaluate(locate, index), "y": 100}, force=True)


def test_the_home_page(real, visit_of):
    site, api = real
    visit = visit_of(api)
    visit.shows("home", "Coverage", "XLM / USDC")
    for kind, rows in ("tokens", "transfers where kind = 'transfer'"), ("contracts", "calls"), ("pools", "swaps"):
        busiest = site.query(f"select contract_id, count(*) from {rows} group by 1 order by 2 desc limit 2")
        assert visit.texts(f"#busiest-{kind} td:last-child")[:2] == [f"{row['count']:,}" for row in busiest]
        assert visit.texts(f"#busiest-{kind} .id")[0].startswith(busiest[0]["contract_id"][:5])
    assert visit.figures() == {
        "Indexer": "No follower",
        "Newest ledger": f"{LAST:,}",
        "Events stored": f"{site.value('select count(*) from events'):,}",
        "Ledgers missing": "0",
    }
    assert (
        visit.page.get_by_role("link", name="Open Dagster").get_attribute("href").startswith("http://127.0.0.1:3000/")
    )


def test_a_tokens_pages(real, visit_of):
    site, api = real
    visit = visit_of(api)
    visit.search("xlm")
    visit.says("The network's own asset")
    visit.search("usdc")
    visit.shows("search", "Issued by GA5ZS…KZVN")
    visit.page.locator(f"a[href$='{USDC}']").click()
    visit.shows("token", "Stellar asset", "Top holders", "Daily volume")
    volume = site.value("select sum(amount) from transfers where contract_id = %s and kind = 'transfer'", USDC)
    assert visit.figures().items() >= {"Volume": f"{volume / 10**7:,.0f} USDC", "Holders": "Not known"}.items()

    visit.click("Holders")
    visit.shows("holders", "partial", "lumen-etl snapshot")
    largest = site.query("select amount from balances where contract_id = %s and amount > 0 order by 1 desc", USDC)
    assert visit.texts(".money") == [f"{in_tokens(row['amount'])} USDC" for row in largest[:25]]
    visit.click("Next")
    assert visit.texts(".money") == [f"{in_tokens(row['amount'])} USDC" for row in largest[25:50]]

    visit.click("Swaps")
    visit.shows("token-swaps")
    assert len(visit.texts("tbody tr")) == site.value(
        "select count(*) from swaps where %s in (sell_token, buy_token)", USDC
    )

    visit.click("Transfers")
    sender = site.value("select from_addr from transfers where contract_id = %s group by 1 having count(*) = 3", USDC)
    visit.apply({"From": f" {sender} "})
    sent = site.query("select * from transfers where contract_id = %s and from_addr = %s order by 1 desc", USDC, sender)
    visit.shows("transfers")
    assert visit.texts(".money") == [f"{in_tokens(row['amount'])} USDC" for row in sent]
    visit.apply({"Kind": "clawback"})
    visit.shows("no-match", "No matching transfers", f"None match in ledgers {FIRST}-{LAST}")
    assert "backfill" not in visit.texts(".empty")[0]
    visit.apply({"From": SCRIPT})
    visit.says("invalid address")
    expect(visit.page.get_by_label("From")).to_have_value(SCRIPT)


def test_a_tokens_candles(real, visit_of):
    api = real[1]
    visit = visit_of(api, f"/explorer/contracts/{XLM}")
    visit.click("USDC")
    visit.shows("candles", "Price in USDC")
    candles = api.get(f"/tokens/{XLM}/candles", params={"quote": USDC, "resolution": "1m"}).json()["data"]
    described = [
        " ".join(f"{part.title()} {candle[part]:.5g}" for part in ("open", "high", "low", "close"))
        for candle in candles
    ]
    assert visit.figures()["Price"] == f"{candles[-1]['close']:.5g} USDC"
    assert described[-1] in visit.texts(".readout")[0]
    hover(visit, 0, -len(candles))
    assert len(candles) > 1
    expect(visit.page.locator(".readout").first).to_contain_text(described[0], use_inner_text=True)
    visit.click("1d")
    visit.says("Price in USDC", f"High {max(candle['high'] for candle in candles):.5g}")


def test_a_pools_pages(real, visit_of):
    site, api = real
    visit = visit_of(api, f"/explorer/contracts/{AQUARIUS_POOL}")
    visit.shows("pool", "3,662.109375 XLM", "849.1331502 USDC", "Price of XLM in USDC", "Reserve")
    swaps = site.query("select * from swaps where contract_id = %s order by event_id", AQUARIUS_POOL)
    amounts = [{row["sell_token"]: row["sell_amount"], row["buy_token"]: row["buy_amount"]} for row in swaps]
    prices = [f"{float(one[USDC] / one[XLM]):.5g}" for one in amounts]
    assert visit.figures()["Last price"] == f"{prices[-1]} USDC"
    expect(visit.page.locator(".annotation-text")).to_have_text(prices[-1])
    hover(visit, 0, 0)
    expect(visit.page.locator(".readout").first).to_contain_text(f"{prices[0]} USDC")
    # Each point lies where the labels of the axis say that its price is.
    plot = visit.page.locator("[data-chart]").first
    ticks = plot.locator(".ytick text").evaluate_all("(all) => all.map((t) => [+t.textContent, t.getCTM().f])")
    (low, bottom), (high, top) = ticks[0], ticks[-1]
    heights = plot.locator(".scatterlayer .point").evaluate_all("(all) => all.map((point) => point.getCTM().f)")
    drawn = [low + (height - bottom) / (top - bottom) * (high - low) for height in heights]
    assert drawn == pytest.approx([float(one[USDC] / one[XLM]) for one in amounts], abs=(high - low) / 100)

    visit.click("Transfers")
    visit.shows("pool-transfers")
    moved = site.value("select count(*) from transfers where %s in (from_addr, to_addr)", AQUARIUS_POOL)
    assert len(visit.texts("tbody tr")) == moved > 0
    visit.click("State")
    visit.shows("state", "ReserveA")

    visit.open(f"/explorer/transactions/{swaps[0]['tx_hash']}")
    visit.shows("transaction", "succeeded", "Swaps", "Transfers", f"{in_tokens(amounts[0][USDC])} USDC")

    visit.open(f"/explorer/contracts/{SOROSWAP_PAIR}/events")
    visit.apply({"Event name": "swap "})
    assert [("swap" in row, "sync" in row) for row in visit.texts("#events tr")] == [(True, False)]


def test_a_contracts_calls_failures_and_expiry(real, visit_of):
    site, api = real
    visit = visit_of(api, f"/explorer/contracts/{FARM}")
    visit.shows("contract", "Nearest expiry")
    failed = site.query("select * from calls where contract_id = %s and not successful", FARM)
    fees = site.value("select sum(fee_charged) from transactions where contract_id = %s", FARM)
    calls = site.value("select count(*) from calls where contract_id = %s", FARM)
    totals = {"Calls": f"{calls}", "Failures": f"{len(failed)}", "Fees": f"{float(fees) / 10**7:.5g} XLM"}
    assert visit.figures().items() >= totals.items()
    visit.says("On 2026-06-19, partly indexed")
    reasons = Counter(
        (row["function"], row["error"] and "{type} error {code}".format(**row["error"])) for row in failed
    )
    (function, reason), count = reasons.most_common(1)[0]
    assert re.match(f"{function} {reason} .*{count} 2026-", visit.texts("#failures tbody tr")[0])
    soonest = "select min(live_until_ledger) from lifetimes where contract_id = %s and live_until_ledger >= %s"
    visit.says(f"after ledger {(ledger := site.value(soonest, FARM, LAST))}")

    visit.click("Calls")
    visit.shows("calls", "succeeded")
    visit.apply({"Outcome": "failed", "Function": function})
    assert len(column(visit, ".alarm")) == sum(row["function"] == function for row in failed)
    visit.click("Expiry")
    visit.apply({"Status": "live"})
    visit.shows("expiry", "temporary")
    assert f"#{ledger}" in visit.texts("tbody tr")[0]
    visit.click("Events")
    visit.shows("farm-events")


def test_an_accounts_pages(real, visit_of):
    site, api = real
    trader = site.value("select sender from swaps where sender like 'G%%' group by 1 order by count(*) desc, 1")
    visit = visit_of(api, f"/explorer/accounts/{trader}")
    visit.shows("account", "Balances", "Latest activity", "swap", "signed call")
    held = site.value("select amount from balances where holder = %s and contract_id = %s", trader, XLM)
    visit.click("Balances")
    visit.says(f"{in_tokens(held)} XLM")

    taker = site.value("select taker from trades group by 1 having count(*) > 25 order by count(*), 1")
    visit.open(f"/explorer/accounts/{taker}/activity")
    visit.shows("activity")
    visit.apply({"Type": "trade"})
    assert column(visit, ".badge") == ["trade"] * site.value(
        "select count(*) from trades where %s in (taker, maker)", taker
    )
    visit.click("NFTs")
    visit.shows("not-indexed", "Not indexed", "No NFTs found")
    visit.click("Swaps")
    visit.shows("none", f"There are none in ledgers {FIRST}-{LAST}")


def test_any_table_with_filters(real, visit_of):
    site, api = real
    visit = visit_of(api)
    visit.click("Tables")
    visit.shows("tables", "liquidity_events", "14 held")
    visit.click("trades")
    visit.apply({"Filter": "venue is", "Value": "pool"})
    visit.apply({"Filter": "sell_amount is at least", "Value": "10000000"})
    visit.shows("table", "venue is pool", "sell_amount is at least 10000000")
    expected = site.query(
        "select sell_amount from trades where venue = 'pool' and sell_amount >= 1e7 order by ledger desc, position desc"
    )
    assert column(visit, "td:nth-last-child(2)") == [f"{row['sell_amount']:,}" for row in expected]
    visit.apply({"Filter": "taker is", "Value": SCRIPT})
    visit.says("invalid address")
    visit.page.locator(".chip", has_text="taker").click()
    expect(visit.page.locator(".chip")).to_have_count(2)
    visit.click("JSON")
    assert json.loads(visit.page.locator("pre").inner_text())["data"][0]["sell_amount"] == str(
        expected[0]["sell_amount"]
    )

    visit.open(f"/explorer/tables/balances?contract_id={USDC}")
    visit.click("amount ↕")
    visit.says(f"{site.value('select max(amount) from balances where contract_id = %s', USDC):,}")
    visit.open(f"/explorer/tables/call_stats?contract_id={FARM}")
    visit.shows("rollup", "plant")
    visit.open("/explorer/tables/candles")
    visit.apply({"Filter": "trades is at least", "Value": "10"})
    visit.shows("view")
    assert len(column(visit, "tr")) == site.value("select count(*) from candles where trades >= 10") > 0
    for table in api.get("/v1/tables").json()["tables"]:
        page = api.get(f"/explorer/tables/{table['name']}").raise_for_status().text
        assert ("<tbody>" in page) == bool(api.get(f"/tables/{table['name']}?limit=1").json()["data"]), table["name"]


def tabs_at(api, path):
    """Yields the HTML of each tab that the page at `path` links to."""
    links = re.search(r'<nav class="tabs">.*?</nav>', api.get(path).raise_for_status().text)[0]
    for url in re.findall('href="(.*?)"', links):
        yield api.get(url).raise_for_status().text


def test_every_tab_of_many_contracts_renders(real):
    site, api = real
    for row in site.query("select distinct contract_id from storage_changes order by 1")[::4]:
        assert not any("Internal error" in page for page in tabs_at(api, f"/explorer/contracts/{row['contract_id']}"))


def test_bad_input_is_named_on_every_tab(real):
    api, names = (
        real[1],
        ("after", "ledger", "quote", "resolution", "event_name", "function", "to", "type", "_filter", "q"),
    )
    paths = [f"/explorer/{path}" for path in ("search", "tables/events", "tables/candles", f"contracts/{USDC}")]
    paths += [
        f"/explorer/contracts/{USDC}/{tab}" for tab in ("events", "calls", "transfers", "holders", "state", "nfts")
    ]
    paths += [f"/explorer/accounts/{USERS[0]}/{tab}" for tab in ("activity", "balances")]
    for path in paths:
        for text in "\0", "9" * 30, SCRIPT:
            for query in dict.fromkeys(names, text), dict.fromkeys(names[1:], text):
                page = api.get(path, params=query, follow_redirects=True)
                assert page.status_code < 500
                assert not re.search("Internal error|<script>", page.text), (path, query)


def test_an_empty_database_claims_nothing(site):
    with site.api() as api:
        for path in f"/explorer/contracts/{contract('any')}", f"/explorer/accounts/{USERS[0]}":
            for page in tabs_at(api, path):
                assert 'class="empty' in page
                assert not re.search("Internal error|There are none|empty none", page)
        assert "Nothing is indexed yet" in api.get("/explorer/tables").text
        assert "is not indexed" in api.get(f"/explorer/events/{7 << 32:019}-{0:010}").text


def test_nfts(site, real_data, visit_of):
    """The recorded ledgers move no NFT, so this takes a mint that was recorded alone."""
    case = cases(real_data, "table")["nft-consecutive-mint"]
    site.load(write_lake(chain_of(case), site.folder / "lake"), 2, 2)
    minted, owner = sorted(f"#{row['token_id']}" for row in case["expected"]), case["expected"][0]["to_addr"]
    with site.api() as api:
        visit = visit_of(api, f"/explorer/contracts/{case['contract_id']}")
        visit.click("NFTs")
        visit.shows("nfts", owner[:5])
        visit.click("History")
        assert sorted(column(visit, "code")) == minted
        visit.apply({"Token id": minted[0][1:]})
        visit.shows("nft-history", "mint", minted[0])
        visit.search(owner)
        expect(visit.page.locator(".tile")).to_have_count(8)


def test_the_demos_events_state_and_interface(demo, visit_of):
    site, api = demo
    visit = visit_of(api)
    visit.search(f"  {COIN.lower()} ")
    visit.shows("demo-token", "Simulated coin", "InsufficientBalance (#1)")
    holders = site.value("select count(*) from balances where contract_id = %s and amount > 0", COIN)
    assert visit.figures()["Holders"] == str(holders)
    visit.click("Events")
    visit.shows("events", "Events a minute", "Transfer", "executable_update")
    transfers = site.query("select * from transfers where contract_id = %s and kind = 'transfer' order by 1 desc", COIN)
    for typed in "Transfer", " transfer ":
        visit.apply({"Event name": typed})
        assert column(visit, ".badge") == ["Transfer"] * len(transfers)

    visit.click("State")
    visit.says("METADATA", "Balance", "known through #579")
    visit.apply({"As of ledger": "9999"})
    visit.shows("state-unknown", "is not known")
    expect(visit.page.get_by_label("As of ledger")).to_have_value("9999")
    visit.click("Interface")
    visit.shows("interface", "Version 2", "breaking")
    expect(visit.page.locator("del")).to_have_text("supply() -> i128")

    visit.search(transfers[0]["event_id"])
    visit.shows("event", "Parameters", f"{in_tokens(transfers[0]['amount'], 6)} SIM")
    visit.search("<img src=x onerror=alert(1)>")
    visit.shows("bad-search", "<img src=x onerror=alert(1)>", "is not a contract")
    visit.search(PAIR)
    visit.shows("demo-pool", "Price of XLM in USDC", "soroswap")
    visit.search(BADGES)
    visit.shows("demo-collection", "Simulated badges", "#0")


def test_a_simulation_on_a_phone(demo, visit_of):
    site, api = demo
    visit = visit_of(api, f"/explorer/contracts/{COIN}")
    page = visit.page
    visit.click("Simulate")
    visit.click("transfer")
    holder = site.value("select holder from balances where contract_id = %s and amount > 5", COIN)
    page.get_by_label("from Address").fill(holder)
    page.get_by_label("to Address").fill(USERS[1])
    for amount, button, expected in [
        ("1.5", "Call", "a whole number; give an amount in its smallest unit"),
        (str(10**30), "Call", "InsufficientBalance"),
        ("5", "Simulate", "0.000005 SIM"),
    ]:
        page.set_viewport_size({"width": 375, "height": 600})
        page.get_by_label("amount i128").fill(amount)
        page.get_by_role("button", name=button).click()
        visit.says(expected)
        expect(page.locator("#outcome > :first-child")).to_be_in_viewport(ratio=1)
    visit.shows("simulation", "1 row in transfers")


def test_the_chains_text_stays_text_and_its_amounts_agree(demo, visit_of):
    site, api = demo
    minted = site.query("select * from transfers where contract_id = %s", MARKUP)[0]
    visit = visit_of(api, f"/explorer/contracts/{MARKUP}")
    visit.shows("markup", SCRIPT)
    # This token's interface is unknown, so nothing names its amount.
    for path in f"contracts/{MARKUP}/events", f"transactions/{minted['tx_hash']}", f"accounts/{USERS[0]}/balances":
        visit.open(f"/explorer/{path}")
        visit.says(f"123.45 {SCRIPT[:23]}")
    others = [
        api.get(path).text for path in ("/", "/explorer/tables/tokens", f"/explorer/accounts/{USERS[0]}/transfers")
    ]
    for page in *tabs_at(api, f"/explorer/contracts/{MARKUP}"), *others:
        assert "<script>" not in page
        assert "Internal error" not in page


def test_entries_are_shown_as_of_a_ledger_without_the_instance(real, visit_of):
    site, api = real
    balance = site.query("select * from contract_data where contract_id = %s order by ledger limit 1", USDC)[0]
    visit = visit_of(api, f"/explorer/contracts/{USDC}/state?ledger={balance['ledger']}")
    expect(visit.page.locator("#instance .unindexed")).to_contain_text("is not known")
    expect(visit.page.locator("#entries")).to_contain_text(balance["key"][1][:5])
    expect(visit.page.get_by_label("As of ledger")).to_have_value(str(balance["ledger"]))


def test_an_accounts_swaps_have_a_next_page(site, visit_of):
    chain = Chain()
    swap = {"amount_0_in": 5, "amount_0_out": 0, "amount_1_in": 0, "amount_1_out": 7, "to": USERS[0]}
    chain.close(*(event(PAIR, [scval.to_string("SoroswapPair"), "swap"], swap) for _ in range(30)))
    site.load(write_lake(chain, site.folder / "lake"), 2, 2)
    with site.api() as api:
        assert column(visit_of(api, f"/explorer/accounts/{USERS[0]}/swaps"), ".badge") == ["soroswap"] * 30


def test_signing_in_leads_only_to_this_server_and_opens_only_reads(demo):
    site, api = demo
    key = site.new_key()
    for asked in "//other.example/", "/\\other.example", "https://other.example/", "/\t/other.example":
        assert api.post("/explorer/key", data={"key": key, "next": asked}).headers["location"] == "/"
    assert api.get("/webhooks", headers={"x-api-key": key}).status_code == 200
    assert api.get("/webhooks").status_code == 401
    api.post("/explorer/sign-out")
    assert not api.cookies


def test_a_library_is_sent_compressed_only_if_that_is_accepted(demo):
    url = re.search('data-plotly="(.*?)"', demo[1].get("/").text)[1]
    packed, whole = (demo[1].get(url, headers={"accept-encoding": accepted}) for accepted in ("gzip", "identity"))
    assert packed.content == whole.content
    assert packed.num_bytes_downloaded < whole.num_bytes_downloaded / 2
    assert demo[1].get("/explorer/libraries/__init__.py").status_code == 404


@pytest.mark.parametrize(
    ("units", "decimals", "expected"),
    [
        ("0", 7, "0"),
        ("-5", 7, "-0.0000005"),
        ("12300", 2, "123"),
        ("1000", 0, "1,000"),
        ("1000", 2**32 - 1, "1,000"),
        (str(2**127 - 1), 38, "1.70141183460469231731687303715884105727"),
    ],
)
def test_amounts_are_exact(units, decimals, expected):
    assert format_amount(units, {"decimals": decimals}) == expected


def test_numbers_are_rounded_for_reading():
    numbers = 0, 0.000012345678, 0.2318749, 100, 1234.56, 123456.7, 1_234_567, 1e8, 2.5e13, 1e40
    expected = "0 0.000012346 0.23187 100 1,234.6 123,457 1.23M 100M 25T 1e+40"
    assert " ".join(map(format_number, numbers)) == expected
