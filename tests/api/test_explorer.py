"""The explorer, in Chromium."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect
from stellar_sdk import scval

from lumen_api.explorer import formatting
from lumen_etl.testing import Chain, contract, event, write_lake
from lumen_etl.testing.economy import USERS
from lumen_etl.testing.showcase import COIN, PAIR
from tests.real_data.test_real_data import FIRST, LAST, MAINNET, recorded_sample
from tests.support.harness import MARKUP, browser

LOOKS = {"light": ("light", 1200, 820), "dark": ("dark", 1200, 820), "phone": ("light", 375, 740)}


class Visit:
    """Fails on a request to another host, a script that runs, or a page wider than the screen."""

    def __init__(self, page, url):
        self.page, self.url, self.problems = page, str(url), []
        page.route(
            lambda asked: not asked.startswith(self.url),
            lambda route: (self.problems.append(route.request.url), route.abort()),
        )
        page.on("dialog", lambda dialog: self.problems.append(dialog.message))
        page.on("console", lambda message: "Content Security" in message.text and self.problems.append(message.text))
        page.goto(self.url)

    def search(self, text):
        self.page.get_by_role("searchbox").fill(text)
        self.page.keyboard.press("Enter")

    def click(self, name):
        self.page.get_by_role("link", name=name, exact=True).first.click()

    def shows(self, name, *texts):
        """With LUMEN_TEST_SCREENSHOTS set to a folder, the page is saved there in each look."""
        for text in texts:
            expect(self.page.locator("main")).to_contain_text(text)
        folder = os.environ.get("LUMEN_TEST_SCREENSHOTS")
        for look, (scheme, width, height) in LOOKS.items() if folder else [("phone", LOOKS["phone"])]:
            self.page.emulate_media(color_scheme=scheme)
            self.page.set_viewport_size({"width": width, "height": height})
            assert self.page.evaluate("document.documentElement.scrollWidth") <= width, name
            if folder:
                self.page.screenshot(path=Path(folder) / f"{name}-{look}.png")
        assert not self.problems


def test_the_demos_contracts(showcase):
    site = showcase[0]
    with site.api() as api, browser() as page:
        visit = Visit(page, api.base_url)
        visit.shows("home", "Coverage", "liquidity_events", "SIM")
        assert page.get_by_role("link", name="Open Dagster").get_attribute("href").startswith("http://127.0.0.1:3000/")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 17, 23)"

        visit.search(f"  {COIN.lower()} ")
        visit.shows("events", "Simulated coin", "Events a ledger", "Transfer", "executable_update")
        visit.click("Older")
        visit.shows("older", "#522", "Newest")
        visit.click("Transfers")
        newest = site.query("select * from transfers where contract_id = %s order by event_id desc limit 1", COIN)[0]
        visit.shows("transfers", f"{newest['amount'] / 10**6:,}".rstrip("0") + " SIM")
        visit.click("Swaps")
        visit.shows("empty", "There are none in ledgers 520-579", "lumen-etl backfill")
        visit.click("State")
        visit.shows("state", "METADATA", "Balance", "known through #579")
        page.get_by_label("As of ledger").fill("9999")
        page.keyboard.press("Enter")
        visit.shows("not-indexed", "is not known", "Choose another ledger")
        visit.click("Interface")
        visit.shows("interface", "Version 2", "breaking")
        expect(page.locator("del")).to_have_text("supply() -> i128")

        visit.click("Call")
        visit.click("transfer")
        holder = site.value("select holder from balances where contract_id = %s and amount > 5", COIN)
        for label, text in {"from Address": holder, "to Address": USERS[1], "amount i128": str(10**30)}.items():
            page.get_by_label(label).fill(text)
        page.get_by_role("button", name="Call").click()
        visit.shows("call-failed", "InsufficientBalance")
        page.get_by_label("amount i128").fill("5")
        page.get_by_role("button", name="Simulate").click()
        visit.shows("call", "0.000005 SIM", "1 row in transfers")

        visit.search(PAIR)
        visit.click("Swaps")
        visit.shows("swaps", "Price of XLM in USDC", "soroswap")
        visit.search(USERS[0])
        visit.shows("account", "Balances", "XLM", "Latest swaps", "123.45 <script>")
        visit.search(newest["tx_hash"].upper())
        visit.shows("transaction", "succeeded")
        visit.search(newest["event_id"])
        visit.shows("event", "Parameters", "Topics")
        visit.search("<img src=x onerror=alert(1)>")
        visit.shows("no-match", "<img src=x onerror=alert(1)>", "is not a contract")

        visit.search(MARKUP)
        for tab in ("Events", "Transfers", "State"):
            visit.click(tab)
            visit.shows("markup", "<script>alert(1)</script>")
            assert not page.locator("main script:not([data-stream])").count()
        visit.click("Interface")
        visit.shows("no-interface", "has not been fetched")

        page.goto(f"{api.base_url}/docs/swagger-ui")
        expect(page.get_by_text("/contracts/{contract_id}/swaps", exact=True)).to_be_visible(timeout=30_000)
        assert not visit.problems


def test_an_empty_database_and_then_real_ledgers(site, real_data):
    sample = recorded_sample(real_data)
    lake = write_lake(sample, site.folder / "lake")
    with site.api() as api, browser() as page:
        visit = Visit(page, api.base_url)
        visit.shows("nothing", "Nothing is indexed yet", "lumen-etl up")
        for tab in ("events", "transfers", "swaps", "state", "interface", "call"):
            assert 'class="empty"' in api.get(f"/explorer/contracts/{contract('any')}/{tab}").raise_for_status().text
        site.load(lake, FIRST, LAST)
        page.reload()
        visit.shows("real-home", "63,092,995", "USDC")
        visit.search(MAINNET.asset_contract("native"))
        visit.shows("real-events", "verified asset", "fee")
        visit.search("CA6PUJLBYKZKUEKLZJMKBZLEKP2OTHANDEOWSFF44FTSYLKQPIICCJBE")
        visit.click("Swaps")
        visit.shows("real-swaps", "3,662.109375 XLM", "849.1331502 USDC", "Price of XLM in USDC")
        visit.click("State")
        visit.shows("real-state", "ReserveA")
        for row in api.get("/contracts").json()[:40:3] + site.query("select distinct contract_id from storage_changes"):
            for tab in ("events", "state"):
                api.get(f"/explorer/contracts/{row['contract_id']}/{tab}").raise_for_status()


def test_the_event_list_is_live(site, tmp_path):
    chain = Chain()
    for name in ("first", scval.to_string("<script>alert(1)</script>")):
        chain.close(event(MARKUP, [name]))
    site.install()
    site.load(lake := write_lake(chain, tmp_path), 2, 2)
    with site.api() as api, browser() as page:
        visit = Visit(page, api.base_url)
        visit.search(MARKUP)
        expect(page.locator("#live")).to_be_visible()
        site.load(lake, 3, 3)
        expect(page.locator("#events .badge")).to_have_text(["<script>alert(1)</script>", "first"])
        assert visit.problems == []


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
    assert formatting.amount(units, {"decimals": decimals}) == expected
