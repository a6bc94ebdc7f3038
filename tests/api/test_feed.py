"""The feed's routes."""

import hashlib
import json
import threading
import time

import polars as pl
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from hypothesis import given, settings
from hypothesis import strategies as st

from lumen_api.feed import pages
from lumen_api.feed import rows as feed_rows
from lumen_etl.formats.cursors import Cursor
from lumen_etl.plugin import Integer, Text, latest, table
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.read import scanning
from lumen_etl.store.retention.pruning import erase, prune
from lumen_etl.testing import Chain, event, write_lake
from tests.support.feeds import HOLDERS, HUGE, LAST, A, B, as_moves, lean, moves, want
from tests.support.harness import failure, wait_until, walk

ROWS = "/v1/tables/transfers/rows"


def page(api, cursor=None, path=ROWS, as_columns=False, **params):
    """With `as_columns` it accepts that form, and adds the `rows` that the columns hold."""
    params = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in params.items()}
    headers = {"accept": "application/vnd.lumen.columns+json"} if as_columns else {}
    response = api.get(path, params=params | ({"cursor": cursor} if cursor else {}), headers=headers)
    assert response.is_success, response.text
    body = response.json()
    if "columns" in body:
        assert (response.headers["content-type"], "rows" in body) == (headers["accept"], False)
        body["rows"] = [
            dict(zip(body["columns"], row, strict=True)) for row in zip(*body["columns"].values(), strict=True)
        ]
    return body


def drain(api, cursor=None, path=ROWS, **params):
    """The rows, and the last page."""
    rows, last = [], page(api, cursor, path, **params)
    params.pop("from_ledger", None)
    while (rows := rows + last["rows"]) is not None and last["has_more"] and not last["rewind"]:
        last = page(api, last["next_cursor"], path, **params)
    return rows, last


def frames(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            fields |= dict([line.split(": ", 1)])
        else:
            yield fields
            fields = {}


def test_the_feed_needs_a_key_only_off_loopback_and_management_always(fed):
    site, api = fed
    assert [failure(api.get(path)) for path in ("/webhooks", "/admin/keys")] == [(401, "unauthorized")] * 2
    for options in ({"api_bind_addr": "0.0.0.0:1"}, {"require_api_key": True}):
        with site.api(**options) as wide:
            for path in (ROWS, "/v1/tables", "/v1/keys", "/v1/tables/transfers/stream"):
                assert failure(wide.get(path)) == (401, "unauthorized")
            assert wide.get(ROWS, headers={"authorization": f"Bearer {site.new_key()}"}).json()["rows"]


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ({"cursor": "7:0000000030064771072-0000000000"}, "not a cursor"),
        ({"cursor": "c1-0-0-2-ffffffffff-0-0"}, "not a cursor"),
        ({"cursor": Cursor.at_ledger(5), "from_ledger": 5}, "not both"),
        ({"from_ledger": 9, "to_ledger": 5}, "after to_ledger"),
        ({"limit": 1001}, "limit"),
        ({"limit": 0}, "limit"),
        ({"too": HOLDERS[0]}, "no filter too; did you mean to?"),
        ({"amount": "1.5"}, "amount"),
        ({"contract_id": "C"}, "invalid contract"),
        ({"kind": "\0"}, "NUL"),
        ({"where": '{"kind": []}'}, "a list of 1"),
        ({"where": '{"kind": "a"}', "kind": "b"}, "twice"),
        ({"filters": '{"a": {"nothing": 1}}'}, "no filter nothing"),
        ({"filters": json.dumps({label: {} for label in "abcdefghi"})}, "1 to 8"),
        ({"filters": "{}"}, "1 to 8"),
        ({"filters": '{"a": {"table": "events"}}'}, "/v1/rows"),
        ({"fields": "amount,nothing"}, "no column nothing"),
    ],
)
def test_what_is_refused(fed, params, complaint):
    response = fed[1].get(ROWS, params=params)
    assert failure(response) == (400, "bad_request")
    assert complaint in response.json()["error"]


def test_cursors_are_exclusive_and_repeatable(fed):
    _, api = fed
    rows, last = drain(api, limit=50)
    assert as_moves(rows) == moves()
    assert len({row["row_id"] for row in rows}) == len(rows)
    assert (last["hole"], last["scanned_ledger"], last["tip_ledger"]) == (None, LAST, LAST)
    for index in (0, 1, 2, 57, len(rows) - 1):
        assert page(api, rows[index]["cursor"])["rows"] == rows[index + 1 :]
    assert as_moves(page(api, Cursor.at_ledger(40), to_ledger=41)["rows"]) == moves(40, 41)


def test_rows_are_those_of_rest_with_exact_amounts_and_a_tag(fed):
    _, api = fed
    for name in ("transfers", "events"):
        fed_rows = drain(api, path=f"/v1/tables/{name}/rows", contract_id=A)[0]
        rest = walk(api, f"/contracts/{A}/{name}", limit=1000)[::-1]
        assert [{"event_type": name} | row for row in rest] == [
            {key: value for key, value in row.items() if key not in ("cursor", "row_id")} for row in fed_rows
        ]
    assert page(api, from_ledger=3, limit=1)["rows"][0]["amount"] == str(HUGE)
    assert page(api, fields="amount", limit=1)["rows"][0].keys() == {"amount", "cursor", "ledger", "event_type"}


FILTERS = st.fixed_dictionaries(
    {},
    optional={
        "contract_id": st.lists(st.sampled_from([A, B]), min_size=1, unique=True),
        "from_addr": st.lists(st.sampled_from(HOLDERS), min_size=1, max_size=2),
        "to_addr": st.lists(st.sampled_from(HOLDERS), min_size=1, max_size=2),
        "amount": st.lists(st.sampled_from([201, 4400, 7902, HUGE]), min_size=1),
    },
)


@settings(max_examples=40)
@given(st.lists(FILTERS, min_size=1, max_size=3), st.integers(2, LAST), st.integers(5, 300), st.booleans())
def test_labelled_filters_on_any_range_and_page_size(fed, filters, first, limit, as_events):
    def labels(move):
        values = dict(zip(["contract_id", "from_addr", "to_addr", "amount"], move[1:], strict=True))
        return [str(n) for n, own in enumerate(filters) if all(values[key] in wanted for key, wanted in own.items())]

    names, name = (
        {"from_addr": "topic1", "to_addr": "topic2"} if as_events else {},
        "events" if as_events else "transfers",
    )
    filters = [{key: wanted for key, wanted in own.items() if key != "amount" or not as_events} for own in filters]
    given = {str(n): {names.get(key, key): wanted for key, wanted in own.items()} for n, own in enumerate(filters)}
    rows, last = drain(fed[1], path=f"/v1/tables/{name}/rows", filters=given, from_ledger=first, limit=limit)
    found = [(row["ledger"], int(row.get("amount") or row["decoded_value"]), row["labels"]) for row in rows]
    assert found == [(move[0], move[4], labels(move)) for move in moves(first) if labels(move)]
    assert last["scanned_ledger"] == LAST


def test_a_scan_that_runs_out_of_time_goes_on_and_an_empty_page_advances(fed, monkeypatch):
    monkeypatch.setattr(feed_rows, "SCAN_SECS", 0)
    monkeypatch.setattr(scanning, "_LEDGERS_PER_STEP", 3)
    first = page(fed[1], amount=7902)
    assert (first["rows"], first["has_more"], first["scanned_ledger"]) == ([], True, 4)
    labelled = {"rare": {"table": "transfers", "amount": 7902}, "all": {"table": "events"}}
    rows = drain(fed[1], path="/v1/rows", filters=labelled)[0]
    assert [row["event_type"] for row in rows] == ["contract"] * len(moves()) + ["transfers"]


def test_a_page_of_columns_says_what_the_page_of_rows_does(showcase):
    with showcase[0].api() as api:
        names = [table["name"] for table in api.get("/v1/tables").json()["tables"] if table["kind"] == "append"]
        compared = set()
        for name in names:
            for options in ({"limit": 300}, {"limit": 2, "fields": "row_id"}):
                as_rows = page(api, path="/v1/rows", table=name, **options)
                as_columns = page(api, path="/v1/rows", as_columns=True, table=name, **options)
                compared |= {name} if as_columns.pop("columns", None) else set()
                assert as_columns == as_rows, name
        assert compared > {"events", "transfers", "swaps", "calls", "storage_changes"}


def test_which_pages_come_as_columns(fed, monkeypatch):
    api = fed[1]
    assert as_moves(page(api, as_columns=True)["rows"]) == moves()
    for options in ({"table": "transfers,events"}, {"table": "transfers", "filters": {"a": {}}}):
        assert "columns" not in page(api, path="/v1/rows", as_columns=True, **options)
    assert "columns" not in page(api, as_columns=True, from_ledger=LAST)
    for accept in ("*/*", "application/*", "application/vnd.lumen.columns+json;q=0", ";;="):
        assert as_moves(api.get(ROWS, headers={"accept": accept}).json()["rows"]) == moves()
    monkeypatch.setattr(pages, "MAX_COLUMN_ROWS", 7)
    assert len(page(api, as_columns=True)["columns"]["ledger"]) == 7
    assert as_moves(drain(api, as_columns=True)[0]) == moves()


def test_several_rows_of_one_event_and_a_column_named_like_a_field(site, tmp_path):
    @table(columns=[Integer("n"), Text("cursor")], key="n")
    def fanned(events):
        return events.select("event_id", cursor=pl.lit("own")).join(pl.DataFrame({"n": range(250)}), how="cross")

    chain = Chain()
    chain.close(event(A, ["a"]), event(B, ["b"]))
    chain.close_empty(20)
    site.install(fanned, latest("newest", of=fanned, key="n"))
    site.load(write_lake(chain, tmp_path), 2, 22)
    with site.api() as api:
        rows = drain(api, path="/v1/rows", table="fanned,events", limit=70)[0]
        assert [row.get("n") for row in rows] == [None, *range(250)] * 2
        assert len({row["row_id"] for row in rows}) == 502
        assert {row.get("cursor_") for row in rows} == {None, "own"}
        fanned_rows = [row for row in rows if "n" in row]
        in_columns = drain(api, path="/v1/rows", as_columns=True, table="fanned", limit=70)[0]
        assert [row | {"cursor": 0} for row in in_columns] == [row | {"cursor": 0} for row in fanned_rows]
        assert "read fanned" in api.get("/v1/tables/newest/rows").json()["error"]
        assert failure(api.get("/v1/tables/absent/rows")) == (404, "not_found")


def test_the_feed_stops_at_a_hole_and_goes_on_when_it_is_filled(site, moves_lake):
    with lean(site).api() as api:
        assert page(api, path="/v1/tables/events/rows")["next_cursor"] is None
        site.load(moves_lake, 50, 59)
        want(site, 10, 59)
        waiting = page(api)
        assert (waiting["rows"], waiting["hole"]) == ([], {"from_ledger": 10, "to_ledger": 49})
        site.load(moves_lake, 10, 27)
        site.load(moves_lake, 28, 28)  # It has no rows, and counts as covered.
        rows, last = drain(api, waiting["next_cursor"])
        assert (as_moves(rows), last["hole"]) == (moves(10, 28), {"from_ledger": 29, "to_ledger": 49})
        site.load(moves_lake, 29, 49, tables=["events"])
        both = drain(api, path="/v1/rows", table="events,transfers")[1]
        assert (both["scanned_ledger"], both["hole"]["from_ledger"]) == (28, 29)
        site.load(moves_lake, 29, 49)
        rows, last = drain(api, last["next_cursor"])
        assert (as_moves(rows), last["hole"], last["rewind"]) == (moves(29, 59), None, None)

        site.load(moves_lake, 70, 79)
        assert page(api, last["next_cursor"])["hole"] == {"from_ledger": 60, "to_ledger": 69}
        assert "Gave up on ledgers 60-69" in site.command("skip", "--from", 2, "--to", 99)
        passed = page(api, last["next_cursor"])
        assert (as_moves(passed["rows"]), passed["skipped"]) == (moves(70), [{"from_ledger": 60, "to_ledger": 69}])

        with connect(site.url) as connection:
            prune(connection, 40, 20)
        assert failure(api.get(ROWS, params={"cursor": waiting["next_cursor"]})) == (410, "cursor_expired")
        assert page(api, limit=1)["rows"][0]["ledger"] == 40


def test_another_contracts_rows_are_a_hole_or_a_rewind_and_never_missed(site, moves_lake):
    lean(site).load(moves_lake, 2, 19, contracts=[A])
    with site.api() as api:
        everything, only_a = drain(api)[1]["next_cursor"], drain(api, contract_id=A)[1]["next_cursor"]
        assert page(api, contract_id=B)["hole"] == {"from_ledger": 2, "to_ledger": 19}
        site.load(moves_lake, 10, 19, contracts=[B])
        assert page(api, only_a, contract_id=A)["rewind"] is None
        rewound = page(api, everything)
        assert rewound["rewind"]["ledger"] == 10
        assert as_moves(drain(api, rewound["next_cursor"])[0]) == moves(10, 19)


def test_rewinds(site, moves_lake, changed_lake):
    lean(site).load(moves_lake, 2, LAST)
    with site.api() as api:
        at = {last: drain(api, to_ledger=last)[1]["next_cursor"] for last in (26, 27, LAST)}
        late, from_30 = (drain(api, from_ledger=first)[1]["next_cursor"] for first in (50, 30))
        site.load(moves_lake, 2, LAST, force=True)
        assert page(api, at[LAST])["rewind"] is None
        site.load(changed_lake, 40, 59, force=True)
        site.load(changed_lake, 20, 39, force=True)

        rewound = page(api, at[LAST])
        assert (rewound["rows"], rewound["rewind"]) == ([], {"ledger": 27, "depth": 53, "reset": False})
        assert page(api, at[LAST]) == rewound
        rows, last = drain(api, rewound["next_cursor"])
        assert (as_moves(rows), last["rewind"]) == (moves(27, changed=(27, 31, 45)), None)
        assert page(api, at[27])["rewind"]["depth"] == 1
        assert as_moves(page(api, at[26], limit=3)["rows"]) == moves(27, 27, [27])
        assert page(api, late)["rewind"] is None
        assert page(api, from_30)["rewind"]["ledger"] == 30

        with connect(site.url) as connection:
            erase(connection)
        reset = page(api, late)
        assert (reset["rewind"], reset["next_cursor"]) == ({"ledger": 2, "depth": 30, "reset": True}, None)


def test_a_rewind_to_the_start_clears_the_cursor_and_a_strangers_is_refused(site, fed, moves_lake, changed_lake):
    lean(site).load(moves_lake, 27, 30)
    with site.api() as api:
        cursor = page(api)["next_cursor"]
        assert "another network or database" in fed[1].get(ROWS, params={"cursor": cursor}).json()["error"]
        site.load(changed_lake, 27, 30, force=True)
        rewound = page(api, cursor)
        assert (rewound["rewind"]["ledger"], rewound["next_cursor"]) == (27, None)


def test_a_page_never_mixes_rows_from_before_and_after_a_rewind(site, moves_lake, changed_lake, monkeypatch):
    lean(site).load(moves_lake, 2, 59)
    steps, writes = scanning.Scan.steps, [lambda: site.load(changed_lake, 20, 59, force=True)]

    def interrupted(*arguments):
        for step in steps(*arguments):
            yield step
            if step.through >= 39 and writes:
                writes.pop()()

    monkeypatch.setattr(scanning.Scan, "steps", interrupted)
    with site.api() as api:
        rows, last = drain(api)
        assert (as_moves(rows), writes) == (moves(2, 59, (27, 31, 45)), [])
        assert page(api, last["next_cursor"])["rewind"] is None


def test_a_page_is_signed(fed):
    cursor = Cursor.at_ledger(5)
    response, (key,) = fed[1].get(ROWS, params={"cursor": cursor}), fed[1].get("/v1/keys").json()["keys"]
    key_id, signature = response.headers["x-lumen-signature"].split(":")
    message = f"lumen-etl page\ncursor={cursor}&table=transfers\n{hashlib.sha256(response.content).hexdigest()}"
    Ed25519PublicKey.from_public_bytes(bytes.fromhex(key["public_key"])).verify(
        bytes.fromhex(signature), message.encode()
    )
    assert key_id == key["key_id"]
    assert (fed[0].folder / "home/signing.key").stat().st_mode & 0o777 == 0o600


def test_long_polls_and_streams_wake_on_commit_and_resume_exactly(site, moves_lake):
    lean(site).load(moves_lake, 2, 9)
    key = {"x-api-key": site.new_key()}
    with site.served(api_workers=1) as api:
        tip, polled = page(api)["next_cursor"], []
        assert page(api, tip, wait=0.05)["next_cursor"] == tip
        poll = threading.Thread(target=lambda: polled.append(page(api, tip, wait=50)))
        poll.start()
        with (
            api.stream("GET", "/v1/tables/transfers/stream", headers=key) as stream,
            api.stream("GET", f"/contracts/{A}/events/stream", params={"poll_interval": 60}) as legacy,
        ):
            ours, theirs = frames(stream), frames(legacy)
            assert (next(ours)["event"], next(theirs)) == ("types", {"": "keep-alive"})
            site.load(moves_lake, 10, 11)
            heard = [next(frame for frame in ours if frame["event"] == "row") for _ in range(6)]
            assert as_moves(json.loads(frame["data"]) for frame in heard) == moves(10, 11)
            events = walk(api, f"/contracts/{A}/events", from_ledger=10)[::-1]
            for row in events:
                body = {"ledger": row["ledger"], "event_id": row["event_id"], "data": row}
                frame = next(theirs)
                assert (frame["id"], json.loads(frame["data"])) == (f"{row['ledger']}:{row['event_id']}", body)
            poll.join(20)
            assert as_moves(polled[0]["rows"]) == moves(10, 11)

            site.query("update lumen.api_keys set revocation_scheduled_at = now()")
            time.sleep(2.1)
            site.load(moves_lake, 12, 12)
            ending = [frame for frame in ours if frame["event"] != "progress"]
            assert [json.loads(frame["data"])["code"] for frame in ending] == ["unauthorized"]

        with api.stream("GET", "/v1/tables/transfers/stream", headers={"last-event-id": heard[0]["id"]}) as stream:
            assert next(frame for frame in frames(stream) if frame["event"] == "row") == heard[1]
        for asked in (
            {"params": {"cursor": 10, "cursor_event_id": events[0]["event_id"]}},
            {"params": {"cursor": 2}, "headers": {"last-event-id": f"10:{events[0]['event_id']}"}},
        ):
            with api.stream("GET", f"/contracts/{A}/events/stream", **asked) as stream:
                assert json.loads(next(f for f in frames(stream) if "data" in f)["data"])["data"] == events[1]


def test_a_stranger_gets_few_streams_and_gets_them_back(fed):
    path, opened = f"/contracts/{A}/events/stream?poll_interval=1", []
    with fed[0].api(api_bind_addr="0.0.0.0:1", anon_rate_limit_per_min=0) as api:

        def attempt():
            opened.append(api.send(api.build_request("GET", path), stream=True))
            return opened[-1].status_code

        assert [attempt() for _ in range(9)] == [200] * 8 + [429]
        opened[0].close()
        wait_until(lambda: attempt() == 200, pause=0.3)


def test_a_rewind_at_the_retention_floor_keeps_a_cursor(site, moves_lake, changed_lake):
    lean(site).load(moves_lake, 2, 39)
    with site.api() as api, connect(site.url) as connection:
        cursor = page(api)["next_cursor"]
        prune(connection, 27, 20)
        site.load(changed_lake, 27, 39, force=True)
        assert page(api, cursor)["scanned_ledger"] == 26
