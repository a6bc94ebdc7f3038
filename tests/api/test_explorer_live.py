"""The explorer beside a follower, in Chromium and behind nginx: its live list, its status, and signing in."""

import json
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from stellar_sdk import scval

from lumen_api.explorer import live
from lumen_api.feed import streams
from lumen_etl.chain.ranges import Span
from lumen_etl.cli.ports import unused_address
from lumen_etl.sources import rpc as rpc_module
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.pruning import erase
from lumen_etl.testing import Chain, DevRpc, contract, event, transaction, write_lake
from tests.pipeline.test_follower import catch_up, following
from tests.support.harness import MARKUP, browser, wait_until
from tests.support.nginx import nginx
from tests.support.visits import Visit

EVENTS = f"/explorer/contracts/{MARKUP}/events"
SCRIPT = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def first_page():
    with browser() as page:
        yield page


@pytest.fixture
def proxied(site, first_page, tmp_path, monkeypatch):
    """Yields a function that serves the site behind nginx for the length of a `with` block, and gives it a visit."""
    monkeypatch.setattr(streams, "HEARTBEAT_SECS", 0.2)
    site.install()
    address = unused_address()
    with nginx(address, tmp_path) as url:
        visit = Visit(first_page, url, "/ready")

        @contextmanager
        def serve(**options):
            with site.api(address=address, anon_rate_limit_per_min=0, **options):
                yield visit

        yield serve
        visit.end()
        first_page.context.clear_cookies()


def lists(visit, *names):
    expect(visit.page.locator("#events .badge")).to_have_text(list(names))


def has_status(visit, text):
    expect(visit.page.locator("#live")).to_have_text(text)


def test_a_list_is_live_only_while_it_is_followed(site, proxied, tmp_path, monkeypatch):
    monkeypatch.setattr(rpc_module, "_ATTEMPTS", 1)
    monkeypatch.setattr(live, "MAX_ROWS", 4)
    chain = Chain()
    chain.close()
    with DevRpc(chain) as rpc, following(site, rpc, contract_ids=[MARKUP]):
        catch_up(site, chain)
        with proxied() as visit:
            visit.open("/")
            assert visit.figures()["Indexer"] == "Following"
            visit.open(f"/explorer/contracts/{contract('other')}/events")
            has_status(visit, "Not live: this contract is not followed")
            visit.says("Not indexed")

            visit.open(EVENTS)
            visit.says("No events", "There are none in ledger 2.")
            has_status(visit, "Live")
            chain.close(event(MARKUP, ["first"]), event(MARKUP, [scval.to_string(SCRIPT)]))
            lists(visit, SCRIPT, "first")
            expect(visit.page.locator(".empty")).to_have_count(0)
            visit.shows("live")

        # The server is down, so the proxy answers 502. What happens meanwhile arrives afterwards, and only once.
        has_status(visit, "Reconnecting…")
        wait_until(lambda: re.search(r"/explorer/live/\S+ \S+ 502", (tmp_path / "access.log").read_text()))
        chain.close(event(MARKUP, ["missed"]))
        with proxied():
            lists(visit, "missed", SCRIPT, "first")
            chain.close(event(MARKUP, ["fourth"]), event(MARKUP, ["fifth"]))
            lists(visit, "fifth", "fourth", "missed", SCRIPT)
            visit.click("Older")
            lists(visit, "first")
            expect(visit.page.locator("#live")).to_have_count(0)

            visit.open(f"{EVENTS}?event_name=Swap")
            has_status(visit, "Live")
            chain.close(event(MARKUP, ["other"]), event(MARKUP, ["Pair", "swap"]))
            lists(visit, "Pair")

            rpc.is_closed = True
            has_status(visit, "Not live: the RPC server is failing")
            visit.open("/")
            assert visit.figures()["Indexer"] == "Source down"
            visit.shows("outage", "cannot read from its RPC server")
    with proxied():
        visit.open(EVENTS)
        has_status(visit, "Not live: the follower has stopped")
        visit.open("/")
        assert visit.figures()["Indexer"] == "Stopped"


def lake_of(folder, *names, genesis_time=1_800_000_000):
    chain = Chain(genesis_time=genesis_time)
    for name in names:
        chain.close(transaction(event(MARKUP, [name])))
    return write_lake(chain, folder / "-".join(names))


def test_a_list_drops_the_rows_of_a_chain_that_was_reset(site, proxied, tmp_path):
    with proxied() as visit:
        visit.open("/")
        visit.shows("nothing", "Nothing is indexed yet", "lumen-etl up")
        visit.click("REST API")
        expect(visit.page.get_by_text("/contracts/{contract_id}/swaps", exact=True)).to_be_visible()
        visit.open(EVENTS)
        visit.says("Not indexed")
        has_status(visit, "Not live: no follower is running")
        site.load(lake := lake_of(tmp_path, "old", "older"), 2, 3)
        lists(visit, "older", "old")

        site.load(lake, 2, 3, force=True)
        stored = site.value("select count(*) from events")
        home = visit.page.request.get(visit.url).text()
        assert re.search(r"Events stored.*?<bdi>(\d+)", home, re.DOTALL)[1] == str(stored)
        assert "No follower" in home

        with connect(site.url) as connection:
            erase(connection)
            lists(visit)
            record_wanted(connection, Scope(Span(2, 2)), with_state=True)
        visit.open(EVENTS)  # The page is made while the new chain's ledger is wanted and not yet stored.
        site.load(lake_of(tmp_path, "new", genesis_time=1_900_000_000), 2, 2)
        lists(visit, "new")
        assert not visit.problems


def test_signing_in_and_out(site, proxied, tmp_path):
    site.load(lake_of(tmp_path, "first", "second"), 2, 3)
    keys, asked = [site.new_key(), site.new_key()], f"{EVENTS}?event_name=first"
    with proxied(require_api_key=True) as visit:
        page = visit.page

        def sign_in(key):
            page.get_by_label("API key").fill(key)
            with page.expect_navigation():
                page.get_by_role("button", name="Sign in").click()

        visit.open(asked)
        visit.shows("sign-in", "An API key is required")
        sign_in("wrong")
        visit.says("That key is unknown")
        sign_in(keys[0])
        assert page.url == visit.url + asked
        lists(visit, "first")

        page.locator("#events .when").click()
        visit.click("JSON")
        assert json.loads(page.locator("pre").inner_text())["event_name"] == "first"
        assert [page.goto(visit.url + path).status for path in ("/v1/tables", "/tables/events")] == [200, 200]

        visit.open("/graphql")
        page.get_by_role("button", name="Execute query").click()
        expect(page.get_by_label("Result Window")).to_contain_text(MARKUP)

        visit.open(asked)
        has_status(visit, "Not live: no follower is running")
        site.query("delete from lumen.api_keys where created_at = (select min(created_at) from lumen.api_keys)")
        has_status(visit, "Not live: the API key is no longer valid. Sign in")
        visit.click("Sign in")
        sign_in(keys[1])
        assert page.url == visit.url + asked

        page.get_by_role("button", name="Sign out").click()
        visit.says("An API key is required")
        assert page.goto(f"{visit.url}/v1/tables").status == 401
