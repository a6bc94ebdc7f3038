import base64
import json
from collections import Counter
from functools import partial

import pytest
from stellar_sdk import scval as sdk

from lumen_api.caches import WorkerCache
from lumen_api.extensions import Extensions
from lumen_api.http.parameters import Paging, TransactionFilters
from lumen_api.queries import events as queries
from lumen_api.queries import tables
from lumen_api.reader import Reader
from lumen_etl.chain.positions import parse_id
from lumen_etl.store.postgres.database import connect, open_database
from lumen_etl.store.read import paging
from lumen_etl.store.schema.tables import EVENTS
from lumen_etl.testing import account, contract, event, write_lake
from lumen_etl.testing.economy import POOL, USDC, USERS, XLM
from tests.support import oracle
from tests.support.harness import failure, simulated_chain, walk

ODD, USER = contract("odd"), account("simulated user 3")
ODD_TOPICS = [sdk.to_uint32(5), 5, 'a "b"\n\x01é', True, None, [sdk.to_uint32(1), "x"], {"k": 1}, "null"]


@pytest.fixture(scope="module")
def ledgers():
    chain = simulated_chain(97)
    chain.close(*(event(ODD, ["odd", topic]) for topic in ODD_TOPICS), event(ODD, []))
    return chain


@pytest.fixture(scope="module")
def loaded(new_site, ledgers):
    site = new_site()
    lake = write_lake(ledgers, site.folder / "lake")
    for first, last in [(50, 99), (2, 9), (10, 49)]:
        site.load(lake, first, last)
    return site


@pytest.fixture(scope="module")
def api(loaded):
    with loaded.served() as client:
        yield client


@pytest.fixture(scope="module")
def events(ledgers):
    return oracle.of_chain(ledgers)[::-1]


def ids(rows):
    return [row["event_id"] for row in rows]


def test_an_event_row(api, events):
    expected = next(row for row in events if row["contract_id"] == POOL)
    row = api.get(f"/events/{expected['event_id']}").json()
    assert row.pop("created_at").endswith("Z")
    assert row == expected | {
        "ledger_closed_at": expected["ledger_closed_at"].strftime("%Y-%m-%dT%H:%M:%SZ"),
        "topics": [base64.b64encode(topic).decode() for topic in expected["topics"]],
        "value": base64.b64encode(expected["value"]).decode(),
        "enriched": None,
        "paging_token": expected["event_id"],
    }


def topic_is(index, text):
    return lambda row: row["decoded_topics"][index : index + 1] == [text]


@pytest.mark.parametrize(
    ("params", "matches"),
    [
        ({"successful_only": "false"}, lambda row: True),
        ({"event_name": "transfer"}, lambda row: row["event_name"] == "transfer"),
        ({"from_ledger": 19, "to_ledger": 41}, lambda row: 19 <= row["ledger"] <= 41),
        ({"from_ledger": -5, "to_ledger": 10**30}, lambda row: True),
        (
            {"since": "2027-01-15T09:02:00+01:00", "until": "2027-01-15T08:04:00.5Z"},
            lambda row: 25 <= row["ledger"] <= 49,
        ),
        ({"successful_only": "true"}, lambda row: row["in_successful_call"]),
        ({"topic1": USER}, topic_is(1, USER)),
        ({"topic2": json.dumps(USER)}, topic_is(2, USER)),
        (
            {"topic0": "fee", "topic1": USER, "to_ledger": 70},
            lambda row: row["decoded_topics"] == ["fee", USER] and row["ledger"] <= 70,
        ),
        ({"topic3": "native"}, topic_is(3, "native")),
    ],
)
def test_event_filters(api, events, params, matches):
    expected = [row for row in events if row["contract_id"] == XLM and matches(row)]
    assert expected
    assert ids(walk(api, f"/contracts/{XLM}/events", **params)) == ids(expected)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("5", [0, 1]),
        ('"5"', [1]),
        ("5.0", [0]),
        ('a "b"\n\x01é', [2]),
        ("true", [3]),
        ("null", [4, 7]),
        ('[1, "x"]', [5]),
        ('{"k":"1"}', [6]),
    ],
)
def test_a_topic_matches_as_text_or_as_json(api, events, text, found):
    odd = [row for row in events[::-1] if row["contract_id"] == ODD]
    assert ids(walk(api, f"/contracts/{ODD}/events", topic1=text)) == ids(odd[index] for index in found[::-1])


@pytest.mark.parametrize(
    "params",
    [
        {"event_name": "absent"},
        {"event_name": "'; drop table events; --"},
        {"topic0": USER},
        {"topic1": '"\\u0000"'},
        {"topic1": '"\\ud800"'},
        {"topic1": "[" * 5000},
        {"topic1": "1e999"},
        {"since": "2030-01-01T00:00:00Z"},
        {"until": "2020-01-01T00:00:00Z"},
        {"from_ledger": 10**30},
        {"param": '{"owner": "nobody"}'},
    ],
    ids=lambda params: repr(params)[:30],
)
def test_no_match_is_an_empty_page(api, params):
    assert api.get(f"/contracts/{XLM}/events", params=params).json() == {
        "data": [],
        "has_more": False,
        "next_cursor": None,
    }


def test_paging(api, events):
    path, expected = f"/contracts/{XLM}/events", [row for row in events if row["contract_id"] == XLM]

    def page(**params):
        return ids(api.get(path, params=params).json()["data"])

    assert page() == page(offset=-1) == ids(expected[:50])
    assert page(limit=0) == ids(expected[:1])
    assert page(limit=10**9) == ids(expected)
    assert page(limit=3, offset=100) == ids(expected[100:103])
    cursor = f"{expected[9]['ledger']}:{expected[9]['event_id']}"
    assert api.get(path, params={"limit": 10}).json()["next_cursor"] == cursor
    assert (
        page(after=cursor, offset=5)
        == page(after=base64.b64encode(cursor.replace(":", "|").encode()).decode())
        == ids(expected[10:60])
    )
    assert api.get(path, params={"offset": 1}).headers["deprecation"] == "true"
    assert not api.get(path, params={"limit": len(expected)}).json()["has_more"]
    assert api.get(f"/contracts/{contract('unknown')}/events").json()["data"] == []


def test_transfers(api, events):
    moves = [row for row in events if row["event_name"] in ("transfer", "mint", "burn")]
    usdc = [row for row in moves if row["contract_id"] == USDC]
    rows = api.get(f"/contracts/{USDC}/transfers", params={"offset": 2}).json()
    assert [(row["event_id"], row["kind"], row["amount"]) for row in rows] == [
        (row["event_id"], row["event_name"], row["decoded_value"]) for row in usdc[2:52]
    ]
    assert ids(walk(api, "/transfers")) == ids(moves)
    assert ids(walk(api, "/transfers", to=POOL)) == ids(filter(topic_is(2, POOL), moves))
    recipient = next(filter(topic_is(1, POOL), usdc))["decoded_topics"][2]
    both = [row for row in usdc if row["decoded_topics"][1:3] == [POOL, recipient]]
    assert ids(walk(api, f"/contracts/{USDC}/transfers", **{"from": POOL, "to": recipient})) == ids(both)
    assert api.get(f"/contracts/{USDC}/transfers", params={"to": POOL}).json() == []


def test_contracts(api, events):
    expected = [
        {
            "contract_id": name,
            "event_count": count,
            "first_seen_ledger": min(row["ledger"] for row in events if row["contract_id"] == name),
            "last_seen_ledger": max(row["ledger"] for row in events if row["contract_id"] == name),
        }
        for name, count in sorted(
            Counter(row["contract_id"] for row in events).items(), key=lambda pair: (-pair[1], pair[0])
        )
    ]
    assert api.get("/contracts").json() == walk(api, "/contracts", limit=2, sort="event_count") == expected
    cursor = api.get("/contracts", params={"limit": 2, "sort": "event_count"}).json()["next_cursor"]
    assert cursor == f"{expected[1]['event_count']}:{expected[1]['contract_id']}"  # Its later events cannot move it.
    assert walk(api, "/contracts", limit=2) == sorted(expected, key=lambda row: row["contract_id"])


def test_transactions(api, events):
    for tx_hash in {row["tx_hash"] for row in events}:
        expected = [row for row in events[::-1] if row["tx_hash"] == tx_hash]
        body = api.get(f"/transactions/{tx_hash.upper()}/events", params={"limit": 3}).json()
        assert (body["tx_hash"], body["count"], body["has_more"]) == (tx_hash, len(expected[:3]), len(expected) > 3)
        assert ids(body["data"]) == ids(expected[:3])
    failed = next(row["tx_hash"] for row in events if not row["in_successful_call"])
    assert api.get(f"/transactions/{failed}/events?successful_only=true").json()["count"] == 0
    assert api.get(f"/transactions/{'0' * 64}/events").json()["count"] == 0


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        (f"/contracts/{XLM[:-1]}A/events", 400, "contract id"),
        (f"/contracts/{USER}/transfers", 400, "contract id"),
        (f"/contracts/{XLM}/events?limit=ten", 400, "limit"),
        (f"/contracts/{XLM}/events?offset=10001", 400, "offset"),
        (f"/contracts/{XLM}/events?after=é", 400, "after"),
        (f"/contracts/{XLM}/events?after=7:0000000008589934592-0000000000", 400, "after"),
        (f"/contracts/{XLM}/events?from_ledger=9&to_ledger=8", 400, "from_ledger"),
        (f"/contracts/{XLM}/events?since=1700000000", 400, "since"),
        (f"/contracts/{XLM}/events?since=2027-01-02T00:00:00Z&until=2027-01-01T00:00:00Z", 400, "since"),
        (f"/contracts/{XLM}/events?param=[1]", 400, "param"),
        (f"/contracts/{XLM}/events?successful_only=maybe", 400, "successful_only"),
        (f"/contracts/{XLM}/events?event_name=%00", 400, "event_name"),
        ("/contracts?after=%00", 400, "after"),
        ("/transactions/abc/events", 400, "hash"),
        ("/events/0000000008589934592-0000009999", 404, "event"),
        ("/events/nonsense", 404, "event"),
        ("/nowhere", 404, "not found"),
    ],
)
def test_errors(api, path, status, cause):
    response = api.get(path)
    assert (response.status_code, response.json()["code"]) == (status, {400: "bad_request", 404: "not_found"}[status])
    assert cause in response.json()["error"]


def test_request_ids_and_methods(api):
    assert api.get("/livez", headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"
    refused = api.post("/contracts")
    assert (refused.status_code, refused.json()["code"], len(refused.headers["x-request-id"])) == (
        405,
        "bad_request",
        36,
    )


def test_metrics_add_up_across_workers(api, events):
    def count():
        lines = api.get("/metrics").text.splitlines()
        assert f"lumenqraph_events_total {len(events)}.0" in lines
        name = 'lumenqraph_http_request_status{method="GET",route="/events/<event_id>",status="404"}'
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    before = count()
    for number in range(20):
        api.get(f"/events/{number}", headers={"connection": "close"})
    assert count() == before + 20


def test_health_from_an_empty_database_to_a_stale_one(site, lake):
    with site.api() as api:
        assert api.get("/health").json().items() >= {"status": "starting", "network": None}.items()
        assert "lag_ledgers" not in api.get("/health").json()
        assert [
            api.get(path).status_code for path in ("/readyz", "/events/" + "0" * 19 + "-" + "0" * 10, "/transfers")
        ] == [503, 404, 200]
        site.load(lake, 2, 30)
        expected = {
            "status": "ok",
            "network": "custom",
            "simulated": True,
            "last_processed_ledger": 30,
            "lag_ledgers": 0,
        }
        assert api.get("/health").json().items() >= expected.items()
        assert len(walk(api, "/transfers")) == len(site.rows("transfers"))
        site.query(
            "select pg_terminate_backend(pid) from pg_stat_activity "
            "where datname = current_database() and application_name like '%api'"
        )
        assert api.get("/readyz").status_code == 200
        site.query("update lumen.progress set advanced_at = now() - interval '121 s'")
        assert (api.get("/health").json()["status"], api.get("/readyz").status_code) == ("degraded", 503)
        site.query("alter table lumen.contracts rename to secret_name")
        assert api.get("/contracts").json() == {"code": "internal_error", "error": "internal error"}


@pytest.mark.parametrize("params", [{"successful_only": True}, {"param": '{"event": "transfer"}'}])
def test_a_slow_filter_ends_its_page_early_and_loses_nothing(loaded, events, monkeypatch, params):
    monkeypatch.setattr(paging, "SCAN_SECS", 0)
    monkeypatch.setattr(paging, "_ROWS_PER_FILTER_STEP", 9)
    with loaded.api() as api:
        first = api.get(f"/contracts/{XLM}/events", params={"limit": 1000, **params}).json()
        found = walk(api, f"/contracts/{XLM}/events", limit=1000, **params)
    expected = [row for row in events if row["contract_id"] == XLM and row["in_successful_call"]]
    assert first["has_more"]
    assert ids(found) == ids(row for row in expected if "param" not in params or row["event_name"] == "transfer")


def test_a_search_with_no_way_to_stop_is_refused_and_a_lookup_stops_between_segments(loaded, events, monkeypatch):
    monkeypatch.setattr(paging, "SCAN_SECS", 0)
    monkeypatch.setattr(paging, "_LONGEST_SECS", 0)
    with loaded.api() as api:
        assert failure(api.get("/tables/transfers?amount=-1&offset=1")) == (400, "bad_request")
        elsewhere = api.get(f"/contracts/{ODD}/transfers", params={"from": USERS[0], "after": ""}).json()
        assert (elsewhere["data"], elsewhere["has_more"]) == ([], True)
        assert walk(api, f"/contracts/{ODD}/transfers", **{"from": USERS[0]}) == []


def test_a_cursor_cannot_ask_for_more_rows_than_its_event_has(loaded, events):
    counts = []

    class Counting(paging.Pager):
        def _read(self, *arguments):
            counts.append(arguments[-1])
            return super()._read(*arguments)

    with connect(loaded.url) as connection:
        place = paging.RowPosition(*parse_id(events[0]["event_id"]), served=999_999)
        page = Counting(connection, 20).page(paging.Selection(EVENTS), "true", limit=2, before=place)
    assert ([row[:2] for row in page.rows], counts) == ([parse_id(row["event_id"]) for row in events[1:3]], [4])


def test_a_lookup_opens_only_the_segments_that_hold_its_rows(loaded, events):
    oldest, absent = events[-1], account("absent")
    lookups = [
        (1, lambda db: queries.transaction_events(db, oldest["tx_hash"], TransactionFilters())),
        (1, lambda db: queries.event(db, oldest["event_id"])),
        (1, lambda db: tables.rows(db, "events", ODD, Paging())),
        (0, lambda db: tables.rows(db, "events", XLM, Paging(topic1=absent))),
        (0, lambda db: tables.rows(db, "events", XLM, Paging(param=json.dumps({"to": absent})))),
        (0, lambda db: tables.rows(db, "transfers", XLM, Paging.model_validate({"from": POOL}))),
    ]
    ends = [events[0], oldest]
    for order in ("asc", "desc"):
        for expected, table, wanted in [
            (1, "events", {"contract_id": [ODD, contract("absent")]}),
            (2, "events", {"event_id": ids(ends)}),
            (2, "events", {"tx_hash": [row["tx_hash"] for row in ends]}),
            (2, "events", {"ledger": [row["ledger"] for row in ends]}),
            (1, "events", {"ledger_closed_at": oldest["ledger_closed_at"].isoformat()}),
            (0, "events", {"contract_id": [XLM, USDC], "topic1": absent, "from_ledger": 20}),
            (0, "transfers", {"to": [absent, contract("absent")], "from_ledger": 20}),
        ]:
            asked = Paging.model_validate(wanted | {"order": order})
            lookups.append((expected, partial(tables.rows, table=table, contract=None, paging=asked)))
    opened = (
        "select count(*) from pg_locks join pg_class on oid = relation where pid = pg_backend_pid() and relispartition"
    )
    with open_database(loaded.settings()) as database, database.connect() as connection:
        for expected, lookup in lookups:
            with connection.transaction():
                lookup(Reader.open(connection, database, WorkerCache(), Extensions()))
                assert connection.execute(opened).fetchone() == (expected,), lookup
