"""Pages without filters, which are answered ahead of Flask and read in one round trip."""

from contextlib import contextmanager

import pytest
from flask import request_started

from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.pruning import erase
from tests.support.feeds import A, B, as_moves, lean, moves
from tests.support.harness import failure

EVENTS = f"/contracts/{A}/events"


@contextmanager
def requests_through_flask():
    seen = []
    with request_started.connected_to(lambda app, **_: seen.append(app)):
        yield seen


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        (EVENTS, {}, 200),
        (f"{EVENTS}?limit=3&after=40%3A0000000171798695936-0000000000", {}, 200),
        (f"/contracts/{B}/transfers?limit=2", {}, 200),
        ("/transfers?after=", {}, 200),
        (f"/contracts/{A}/trades", {}, 200),
        ("/tables/transfers?limit=100000", {}, 200),
        (f"/accounts/{B}/transfers", {}, 200),
        ("/tables/absent", {}, 404),
        ("/contracts/C/events", {}, 400),
        (f"{EVENTS}?limit=many", {}, 400),
        (f"{EVENTS}?after=%ff", {}, 400),
        (EVENTS, {"host": "rebound.example"}, 400),
        (EVENTS, {"x-api-key": "unknown"}, 401),
    ],
)
def test_the_shortcut_answers_as_flask_does(fed, path, headers, status):
    headers = headers | {"x-request-id": "same"}
    with requests_through_flask() as seen:
        quick = fed[1].get(path, headers=headers)
        assert not seen
        usual = fed[1].get(path, headers=headers | {"cookie": "any=1"})
        assert seen
    assert (quick.status_code, usual.status_code, quick.content) == (status, status, usual.content)
    assert dict(quick.headers) | {"date": ""} == dict(usual.headers) | {"date": ""}


def test_what_is_left_to_flask(fed):
    site, api = fed
    assert failure(api.get(f"{EVENTS}?limit=1&limit=2")) == (400, "bad_request")
    assert api.get(f"{EVENTS}?offset=1").headers["deprecation"] == "true"
    assert (api.head(EVENTS).content, api.post(EVENTS).status_code) == (b"", 405)
    with site.api(cors_allowed_origins="https://app.example") as shared:
        allowed = shared.get(EVENTS, headers={"origin": "https://app.example"}).headers["access-control-allow-origin"]
    assert allowed == "https://app.example"


def test_the_shortcut_needs_a_key_charges_its_limit_and_is_counted(fed):
    site = fed[0]
    with site.api(require_api_key=True) as api, requests_through_flask() as seen:
        key = {"x-api-key": site.new_key(rate_limit_per_min=2)}
        assert [api.get(EVENTS, headers=given).status_code for given in ({}, key, key, key)] == [401, 200, 200, 429]
        assert not seen
        series = 'lumenqraph_http_request_status{method="GET",route="/contracts/<contract_id>/events",status="200"} 2.0'
        assert series in api.get("/metrics").text


def test_a_page_follows_every_write(site, moves_lake, changed_lake):
    def newest(path):
        return as_moves(api.get(path, params={"after": "", "limit": 1000}).json()["data"])[::-1]

    with lean(site).api() as api:
        assert failure(api.get("/tables/transfers")) == (404, "not_found")
        for lake, last, changed in ((moves_lake, 10, ()), (moves_lake, 50, ()), (changed_lake, 50, (27, 31, 45))):
            site.load(lake, 2, last, force=True)
            assert newest(f"/contracts/{A}/transfers") == [move for move in moves(2, last, changed) if move[1] == A]
            assert newest("/tables/transfers") == moves(2, last, changed)
        with connect(site.url) as connection:
            erase(connection)
        assert newest(f"/contracts/{A}/transfers") == []
