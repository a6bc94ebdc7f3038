"""No request makes a worker build, or keep, more than a bounded number of bytes."""

import json
import random
import subprocess
import tracemalloc
from contextlib import closing

import pytest
from stellar_sdk import scval

from lumen_api import caches
from lumen_api.database_access import DatabaseAccess
from lumen_api.extensions import Extensions
from lumen_api.queries import stats
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.store.postgres.database import open_database
from lumen_etl.store.read import fetching
from lumen_etl.testing import Chain, contract, event, instance, write, write_lake
from tests.support import feeds
from tests.support.harness import COMMAND, failure, walk

BULKY = contract("bulky")
BLOB = bytes(range(256)) * 200  # As hex, about 100 kB.
ROWS = 120


@pytest.fixture(scope="module")
def bulky(new_site):
    """A contract with large storage entries and events, and a client of its API."""
    site, chain = new_site(), Chain(2)
    chain.close(instance(BULKY, b"\1" * 32, {"blob": scval.to_bytes(BLOB)}))
    for start in range(0, ROWS, 10):
        numbers = range(start, start + 10)
        chain.close(
            *(write(BULKY, ["Blob", number], scval.to_bytes(BLOB)) for number in numbers),
            *(event(BULKY, ["blob", number], scval.to_bytes(BLOB)) for number in numbers),
        )
    site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest)
    with site.api() as api:
        yield site, api


def ask(api, query):
    return api.post("/graphql", json={"query": query}).raise_for_status().json()


def aliased_storage(fields, aliases):
    states = " ".join(f's{n}: contractState(contractId: "{BULKY}") {{ ...F }}' for n in range(fields))
    return f"{{ {states} }} fragment F on StateVersion {{ {' '.join(f'a{n}: storage' for n in range(aliases))} }}"


def test_aliases_cannot_multiply_a_reply_past_the_limit(bulky, caplog):
    _, api = bulky
    refused = ask(api, aliased_storage(2, 100))
    assert (refused["data"], "Traceback" in caplog.text) == (None, False)
    assert ["over the limit of 16 MB" in error["message"] for error in refused["errors"]] == [True]
    stored = api.get(f"/contracts/{BULKY}/state").json()["versions"][0]["storage"]
    assert ask(api, aliased_storage(1, 2)) == {"data": {"s0": [{"a0": stored, "a1": stored}]}}


def test_long_aliases_count_towards_the_limit(bulky):
    lists = " ".join(f'list{n}: contractData(contractId: "{BULKY}", limit: 30) {{ ...F }}' for n in range(3))
    refused = ask(bulky[1], f"{{ {lists} }} fragment F on DataKey {{ {'a' * 200_000}: ledger }}")
    assert "over the limit of 16 MB" in refused["errors"][0]["message"]


def test_contracts_is_priced_by_how_many_there_are(site):
    ids = sorted(contract(str(number)) for number in range(300))
    site.query(
        """insert into lumen.contracts (contract_id, event_count, first_seen_ledger, last_seen_ledger)
           select unnest(%s::text[]), 1, 2, 2""",
        ids,
    )
    with site.api(graphql_max_complexity=20) as api:
        assert "costs 30, over the limit of 20" in ask(api, "{ contracts { contractId } }")["errors"][0]["message"]
        first = ask(api, "{ contracts(limit: 200) { contractId } }")["data"]["contracts"]
        rest = ask(api, f'{{ contracts(limit: 200, after: "{first[-1]["contractId"]}") {{ contractId }} }}')
    assert sorted(row["contractId"] for row in first + rest["data"]["contracts"]) == ids


@pytest.mark.parametrize(
    ("path", "parameters", "column"),
    [
        ("events", {}, "event_id"),
        ("events", {"order": "asc"}, "event_id"),
        ("contract_data", {}, "key_hash"),
        ("contract_data_latest", {}, "key_hash"),
        ("data", {}, "key_hash"),
        ("data", {"ledger": 14}, "key_hash"),
    ],
)
def test_a_page_of_large_rows_ends_early_and_loses_none(bulky, path, parameters, column):
    _, api = bulky
    url, name = f"/contracts/{BULKY}/{path}", "keys" if path == "data" else "data"
    first = api.get(url, params={"limit": 1000, **parameters})
    assert (first.json()["has_more"], len(first.content) < 5_000_000) == (True, True)
    found = [row[column] for row in walk(api, url, name, limit=1000, **parameters)]
    assert len(found) == len(set(found)) == ROWS


def test_rows_that_an_offset_passes_do_not_count(bulky):
    rows = bulky[1].get(f"/contracts/{BULKY}/events", params={"offset": ROWS - 2}).json()["data"]
    assert [row["decoded_topics"] for row in rows] == [["blob", "1"], ["blob", "0"]]


def test_a_feed_page_of_large_rows_ends_early_and_loses_none(bulky):
    pages, cursor = [], {}
    while not pages or pages[-1]["has_more"]:
        pages.append(bulky[1].get("/v1/tables/events/rows", params=cursor).json())
        cursor = {"cursor": pages[-1]["next_cursor"]}
    assert max(len(page["rows"]) for page in pages) <= 40
    assert [int(row["decoded_topics"][1]) for page in pages for row in page["rows"]] == list(range(ROWS))
    batches = []
    feeds.client_of(bulky[1]).consume(batches.append, tail=False)  # This reads pages of columns.
    assert max(len(batch.rows) for batch in batches) <= 40
    assert [int(row["decoded_topics"][1]) for batch in batches for row in batch.rows] == list(range(ROWS))


def test_large_rows_are_not_fetched_before_they_are_left_out(bulky):
    with open_database(bulky[0].settings()) as database, database.connect() as connection:
        page = fetching.RowBuffer()
        tracemalloc.start()
        # Its last rows divide by zero, so it also fails if the server is made to finish it.
        page.fetch(connection, "select 1, 1 / (20000 - n), repeat('x', 100000) from generate_series(1, 20000) as n", [])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (len(page.rows), peak < 20_000_000, connection.execute("select 1").fetchone()) == (40, True, (1,))


def test_a_list_without_a_cursor_is_refused_when_too_large(fed, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_LIST_BYTES", 100)
    for path in ("/transfers", "/contracts"):
        assert failure(fed[1].get(path)) == (400, "bad_request")
        assert "page with `after`" in fed[1].get(path).json()["error"]


@pytest.mark.parametrize("seed", range(3))
def test_pages_give_the_same_rows_wherever_their_size_cuts_them(showcase, monkeypatch, seed):
    xlm = showcase[0].value("select contract_id from lumen.contracts order by event_count desc limit 1")
    lists = [(f"/tables/{table}", {"to_ledger": 523}) for table in ("events", "transfers", "balance_changes")]
    lists += [
        ("/tables/balances", {}),
        (f"/contracts/{xlm}/events", {"param": '{"event": "transfer"}', "to_ledger": 530}),
    ]
    cases = [(path, {"limit": 1000, "order": order, **own}) for path, own in lists for order in ("asc", "desc")]
    with showcase[0].api() as api:
        expected = [api.get(path, params=own).json()["data"] for path, own in cases]
        monkeypatch.setattr(fetching, "MAX_PAGE_BYTES", random.Random(seed).randrange(1, 3000))
        assert all(expected)
        assert [walk(api, path, **own) for path, own in cases] == expected


def test_remembered_counts_are_dropped_by_their_size(fed, monkeypatch):
    monkeypatch.setattr(caches, "MAX_READ_CACHE_BYTES", 100_000)
    settings, sizes = fed[0].settings(), []
    with (
        open_database(settings) as database,
        closing(DatabaseAccess.open(database, Extensions.load(load_plugins()))) as db,
    ):
        for first in range(2, 42):
            rows = db.read(stats.stats, feeds.A, stats.StatsFilters(bucket="ledger", from_ledger=first)).rows
            sizes.append(sum(len(value) for value in db.cache.current[1].values() if isinstance(value, list)))
            assert rows
    assert sizes != sorted(sizes)


def test_mcp_bounds_each_call_and_runs_no_batch(bulky):
    site = bulky[0]
    hello = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    call = {"name": "get_contract_data", "arguments": {"contract_id": BULKY, "limit": 1000}}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "mcp"], env=site.environment(), cwd=site.folder, **options) as server:

        def send(message):
            print(json.dumps(message), file=server.stdin, flush=True)

        send({"jsonrpc": "2.0", "id": "hello", "method": "initialize", "params": hello})
        server.stdout.readline()
        send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        send([{"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": call} for n in range(50)])
        send({"jsonrpc": "2.0", "id": "single", "method": "tools/call", "params": call})
        earlier = []
        while (reply := json.loads(server.stdout.readline())).get("id") != "single":
            earlier.append(reply)
    page = json.loads(reply["result"]["content"][0]["text"])
    assert (page["has_more"], len(page["keys"]) <= 40, [own for own in earlier if "result" in own]) == (True, True, [])
