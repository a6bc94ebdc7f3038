"""A proxy on the server's own machine does not lend strangers the trust that local programs have."""

import socket
from contextlib import ExitStack

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from lumen_etl.orchestration import webserver
from tests.support.feeds import A
from tests.support.harness import failure

STREAM = f"/contracts/{A}/events/stream"
FORWARDED = {"x-forwarded-for": "192.0.2.1"}


@pytest.fixture
def site(fed):
    fed[0].query("truncate lumen.buckets")
    return fed[0]


@pytest.mark.parametrize(
    ("settings", "headers"),
    [
        ({}, FORWARDED),
        ({}, {"forwarded": "for=192.0.2.1"}),
        ({}, {"x-real-ip": "192.0.2.1"}),
        ({}, {"host": "192.0.2.7"}),
        ({"anon_rate_limit_per_min": 100, "rpc_route_rate_limit_per_min": 10}, {}),
        ({"api_allowed_hosts": "api.example"}, {"host": "localhost"}),
        ({"rate_limit_trust_xff": True}, FORWARDED),
    ],
)
def test_a_stranger_behind_a_proxy_has_few_streams_and_no_feed(site, settings, headers):
    with site.api(**settings) as api, ExitStack() as streams:
        api.headers.update(headers)
        assert failure(api.get("/v1/tables")) == (401, "unauthorized")
        assert [streams.enter_context(api.stream("GET", STREAM)).status_code for _ in range(9)] == [200] * 8 + [429]
        assert api.get("/v1/tables", headers={"x-api-key": site.new_key()}).status_code == 200


def test_strangers_are_rate_limited_while_local_programs_are_not(site):
    with site.api() as api:
        api.get("/contracts", headers=FORWARDED).raise_for_status()
        site.query("update lumen.buckets set tokens = -1000")
        assert api.get("/contracts", headers=FORWARDED).headers["x-ratelimit-limit"] == "60"
        assert api.get("/v1/tables").status_code == 200


def test_a_proxy_that_adds_no_header_is_known_by_its_protocol(site):
    with site.served(api_workers=1) as api:
        for version, status in (("1.0", b"401"), ("1.1", b"200")):
            with socket.create_connection((api.base_url.host, api.base_url.port)) as proxy:
                proxy.sendall(f"GET /v1/tables HTTP/{version}\r\nHost: {api.base_url.netloc.decode()}\r\n\r\n".encode())
                assert proxy.recv(12).endswith(status)


def test_a_mounted_instance_tells_strangers_from_local_programs(site):
    with site.api() as inner, site.api(instance_mounts=f"inner={inner.base_url}") as api:
        assert [api.get("/inner/v1/tables", headers=own).status_code for own in ({}, FORWARDED)] == [200, 401]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "http://localhost:1"}, 200),
        ({"origin": "https://listed.example"}, 200),
        ({"origin": "http://public.example", "x-forwarded-host": "public.example"}, 200),
        ({"origin": "https://public.example", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "http://other.example"}, 400),
        ({"origin": "http://localhost:2"}, 400),
        ({"origin": "null"}, 400),
        ({"sec-fetch-site": "same-site"}, 400),
        ({"sec-fetch-site": "cross-site"}, 400),
    ],
)
def test_the_api_and_dagster_refuse_the_same_origins(site, headers, status):
    settings = site.settings(api_allowed_hosts="listed.example")
    dagster = TestClient(webserver.refuse_other_sites(PlainTextResponse(""), settings))
    asked = {"json": {"query": "{ __typename }"}, "headers": headers | {"host": "localhost:1"}}
    with site.api(api_allowed_hosts="listed.example") as api:
        assert [server.post("/graphql", **asked).status_code for server in (api, dagster)] == [status] * 2
