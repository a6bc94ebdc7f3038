"""One caller's requests make only that caller wait. Requests are held by locks, so nothing here depends on speed."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from werkzeug.wrappers import Response

from lumen_api import connections
from lumen_api.access import shares
from lumen_etl.store.postgres.database import connect
from tests.support import feeds
from tests.support.harness import failure, http_server, wait_until

GREEDY, OTHER = ({"x-forwarded-for": f"192.0.2.{number}"} for number in (1, 2))
ROUTES = """
import time
from lumen_etl.plugin import hookimpl

@hookimpl
def register_routes(routes, query):
    @routes.get("/busy")
    def busy():
        while not query("select pg_try_advisory_xact_lock_shared(7) as is_free")[0]["is_free"]:
            query("select pg_sleep(600)")
        return []

    @routes.get("/slow")
    def slow():
        return query("select pg_sleep(0.02)::text") + query("select 1")

    @routes.get("/large")
    def large():
        return "x" * 30_000_000
"""


@pytest.fixture
def site(site, moves_lake, monkeypatch):
    monkeypatch.setattr(shares, "LONG_TURN_SECS", 3600)
    feeds.lean(site).load(moves_lake, 10, 19)
    (folder := site.folder / "plugins").mkdir()
    (folder / "costly.py").write_text(ROUTES)
    site.options |= {"plugins_dir": folder, "rate_limit_trust_xff": True, "anon_rate_limit_per_min": 0}
    return site


def sleeping(site):
    return site.value(
        "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'"
    )


@contextmanager
def flood(site, api, callers):
    """Each caller sends a request that keeps a connection until the block ends. This yields their futures."""
    with (
        httpx.Client(base_url=api.base_url, trust_env=False, timeout=60, limits=httpx.Limits()) as client,
        ThreadPoolExecutor(len(callers)) as threads,
        connect(site.url) as holder,
    ):
        holder.execute("select pg_advisory_lock(7)")
        replies = [threads.submit(client.get, "/busy", headers=headers) for headers in callers]
        try:
            yield replies
        finally:
            holder.execute("select pg_advisory_unlock(7)")
            wake = """select pg_cancel_backend(pid) from pg_stat_activity
                      where datname = current_database() and wait_event = 'PgSleep'"""
            wait_until(lambda: holder.execute(wake) and all(reply.done() for reply in replies))


@pytest.mark.parametrize("has_key", [False, True])
def test_one_callers_flood_leaves_connections_for_the_others(site, has_key):
    greedy = OTHER | {"x-api-key": site.new_key()} if has_key else GREEDY
    with site.api() as api, flood(site, api, [greedy] * 30) as replies:
        wait_until(lambda: sleeping(site) == 4)
        assert api.get("/transfers", headers=OTHER).raise_for_status().json()
        assert api.get("/health", headers=greedy).status_code == 200
        assert (sleeping(site), any(reply.done() for reply in replies)) == (4, False)
    assert [reply.result().status_code for reply in replies].count(200) == 26  # The rest were cancelled.


def test_health_checks_answer_when_every_other_connection_is_taken(site):
    with site.api() as api, flood(site, api, [GREEDY, OTHER] * 4):
        wait_until(lambda: sleeping(site) == 8)
        assert [api.get(path, headers=GREEDY).status_code for path in ("/livez", "/readyz", "/health")] == [200] * 3


def test_requests_beyond_a_callers_queue_are_refused(site):
    with site.api() as api, flood(site, api, [GREEDY] * 70) as replies:
        wait_until(lambda: sum(reply.done() for reply in replies) == 70 - 64)
        refused = [reply.result() for reply in replies if reply.done()]
        assert {(*failure(reply), reply.headers["retry-after"]) for reply in refused} == {(429, "rate_limited", "1")}
        assert api.get("/transfers", headers=OTHER).status_code == 200


def test_a_caller_with_a_long_request_gets_two_connections(site, monkeypatch):
    monkeypatch.setattr(shares, "LONG_TURN_SECS", 0)
    monkeypatch.setattr(shares, "MAX_QUEUE_SECS", 0.01)
    with site.api() as api, flood(site, api, [GREEDY]):
        wait_until(lambda: sleeping(site) == 1)
        with ThreadPoolExecutor(3) as threads:
            replies = [threads.submit(api.get, "/busy", headers=GREEDY) for _ in range(3)]
            wait_until(lambda: sum(reply.done() for reply in replies) == 2 and sleeping(site) == 2)
            site.query(
                """select pg_cancel_backend(pid) from pg_stat_activity
                   where datname = current_database() and wait_event = 'PgSleep'"""
            )
    assert [reply.result().status_code for reply in replies].count(429) == 2


def test_a_caller_that_has_used_its_time_gets_one_connection(site, monkeypatch):
    for name, value in {"FREE_SECS": 0, "ALLOWANCE_SECS": 0.001, "REFILL_PER_SEC": 1e-6}.items():
        monkeypatch.setattr(shares, name, value)
    with site.api() as api:
        assert api.get("/slow", headers=GREEDY).status_code == 200
        monkeypatch.setattr(shares, "MAX_QUEUE_SECS", 0.01)
        with flood(site, api, [GREEDY] * 4) as replies:
            wait_until(lambda: sum(reply.done() for reply in replies) == 3 and sleeping(site) == 1)
            assert {failure(reply.result()) for reply in replies if reply.done()} == {(429, "rate_limited")}
            assert api.get("/transfers", headers=OTHER).status_code == 200


def test_a_request_of_many_queries_has_a_deadline(site, monkeypatch):
    monkeypatch.setattr(shares, "MAX_WORK_SECS", 0.01)
    with site.api() as api:
        assert "the request took over" in api.get("/slow").json()["error"]


def test_requests_for_a_locked_table_leave_the_pool_to_other_routes(site, monkeypatch):
    with site.api() as api, ThreadPoolExecutor(30) as threads, connect(site.url) as locker:
        expected = api.get("/transfers").json()
        with locker.transaction():
            locker.execute("lock table lumen_rows.transfers")
            blocked = [threads.submit(api.get, "/transfers", headers=caller) for caller in [GREEDY, OTHER] * 15]
            wait_until(lambda: site.value("select count(*) from pg_locks where not granted"), pause=0)
            assert {api.get("/contracts", headers=GREEDY).status_code for _ in range(10)} == {200}
            monkeypatch.setattr(connections, "MAX_LOCK_WAIT_SECS", 0)
            assert failure(api.get("/transfers")) == (503, "unavailable")
            assert not any(reply.done() for reply in blocked)
        assert [reply.result().json() for reply in blocked] == [expected] * 30


def test_unread_replies_hold_up_only_their_caller(site, monkeypatch):
    monkeypatch.setattr(shares, "MAX_QUEUE_SECS", 0.01)
    with site.api() as api:
        with socket.create_connection((api.base_url.host, api.base_url.port)) as idle:
            idle.sendall(b"GET /large HTTP/1.1\r\nHost: localhost\r\nX-Forwarded-For: 192.0.2.1\r\n\r\n")
            assert idle.recv(12) == b"HTTP/1.1 200"
            assert failure(api.get("/contracts", headers=GREEDY)) == (429, "rate_limited")
            assert len(api.get("/large", headers=OTHER).content) == 30_000_000
        wait_until(lambda: api.get("/contracts", headers=GREEDY).status_code == 200)


def test_open_streams_leave_their_caller_its_turns(site):
    with site.api() as api, ExitStack() as streams:
        for _ in range(8):
            opened = streams.enter_context(api.stream("GET", f"/contracts/{feeds.A}/events/stream", headers=GREEDY))
            assert opened.status_code == 200
        assert api.get("/transfers", headers=GREEDY).status_code == 200


def test_one_caller_cannot_take_every_request_to_another_server(site):
    arrived, released = [], threading.Event()

    def stage(request):
        arrived.append(request.path)
        return Response(str(request.path == "/quick" or released.wait(60)))

    with http_server(stage) as url, site.api(instance_mounts=f"stage={url}") as api, ThreadPoolExecutor(20) as threads:
        stalled = [threads.submit(api.get, "/stage/stalled", headers=GREEDY) for _ in range(20)]
        wait_until(lambda: len(arrived) >= 8)
        assert (api.get("/stage/quick", headers=OTHER).status_code, arrived.count("/stalled")) == (200, 8)
        released.set()
        assert {reply.result().status_code for reply in stalled} == {200}
