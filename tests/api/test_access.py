"""Keys, limits, origins, hosts and mounts."""

import hashlib
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from werkzeug.wrappers import Response

from lumen_api.access import guard
from lumen_etl.cli.admin_key import first_admin_key
from lumen_etl.cli.ports import unused_address
from lumen_etl.errors import ConfigError
from lumen_etl.testing.showcase import COIN
from tests.support.harness import failure, http_server, wait_until

CALL = f"/contracts/{COIN}/call", {"function": "decimals"}
PUBLIC = [
    "/health",
    "/livez",
    "/readyz",
    "/metrics",
    "/openapi.json",
    "/docs/swagger-ui",
    "/",
    "/explorer/static/explorer.css",
]
WIDE = "0.0.0.0:8080"  # Only what the settings say: the test's server still listens on loopback.


@pytest.fixture
def site(showcase):
    showcase[0].query("truncate lumen.buckets")
    return showcase[0]


def status(api, path="/contracts", **headers):
    return api.get(path, headers={name.replace("_", "-"): text for name, text in headers.items()}).status_code


def test_a_required_key(site):
    key = site.new_key()
    with site.api(require_api_key=True, anon_rate_limit_per_min=0) as api:
        assert [status(api, path) for path in PUBLIC] == [200] * len(PUBLIC)
        assert COIN not in api.get("/").text
        for path in (
            "/contracts",
            "/v1/tables",
            "/graphql",
            f"/explorer/contracts/{COIN}",
            f"/contracts/{COIN}/nfts/1/owner",
        ):
            assert status(api, path) == 401
        assert (
            failure(api.post(CALL[0], json=CALL[1])) == failure(api.post("/graphql", json={})) == (401, "unauthorized")
        )
        assert status(api, x_api_key=key) == status(api, authorization=f"bEARER {key}") == 200
        assert status(api, x_api_key="wrong", authorization=f"Bearer {key}") == 401
        assert api.post("/explorer/key", data={"key": "wrong"}).status_code == 401
        assert "HttpOnly" in api.post("/explorer/key", data={"key": key}).headers["set-cookie"]
        assert COIN in api.get("/").text
        assert status(api) == status(api, "/v1/tables") == 200
    with site.api() as api:
        assert "lumen_key=;" in api.get("/", headers={"cookie": "lumen_key=revoked"}).headers["set-cookie"]


def test_keyless_callers(site):
    with site.api(rpc_require_api_key=True) as api:
        assert [
            status(api),
            status(api, "/v1/tables"),
            status(api, x_api_key="lqk_wrong"),
            status(api, "/admin/keys"),
        ] == [200, 200, 401, 401]
        assert failure(api.post(CALL[0], json=CALL[1])) == (401, "unauthorized")
        assert api.post(CALL[0], json=CALL[1], headers={"x-api-key": site.new_key()}).json()["result"] == 6
        assert api.post(CALL[0], json=CALL[1], headers={"x-api-key": site.new_key(scopes=["read"])}).status_code == 401
        assert {status(api) for _ in range(70)} == {200}
    with site.api(api_bind_addr=WIDE) as api:
        assert status(api, "/v1/tables") == 401
        assert [api.post(CALL[0], json=CALL[1]).status_code for _ in range(11)] == [200] * 10 + [429]
        assert (
            wait_until(lambda: (r := api.get("/contracts")).status_code == 429 and r.headers, pause=0)[
                "x-ratelimit-limit"
            ]
            == "60"
        )
        home = wait_until(lambda: COIN not in (r := api.get("/")).text and r, 5, pause=0)
        assert (home.status_code, "Over the limit" in home.text) == (200, True)


def test_the_admin_routes(site, monkeypatch):
    monkeypatch.setattr(guard, "_KEY_CACHE_SECS", 0.05)
    with site.api() as api:
        api.headers["x-api-key"] = site.new_key(scopes=["admin"])
        made = api.post("/admin/keys", json={"name": "ci", "rate_limit_per_min": 500})
        key, prefix = made.json()["key"], made.json()["key_hash_prefix"]
        assert (made.status_code, key[:4], made.json()["tier"]) == (201, "lqk_", "free")
        assert (
            site.value("select key_hash from lumen.api_keys where name = 'ci'")
            == hashlib.sha256(key.encode()).hexdigest()
        )
        assert [status(api, x_api_key=key), status(api, "/admin/keys", x_api_key=key)] == [200, 401]
        listed = api.get("/admin/keys").json()["data"][0]
        assert (listed["key_hash_prefix"], "key" in listed, bool(listed["last_used_at"])) == (prefix, False, True)

        rotated = api.post(f"/admin/keys/{prefix}/rotate", json={"grace_seconds": 600})
        assert (rotated.status_code, rotated.json()["rate_limit_per_min"]) == (201, 500)
        assert status(api, x_api_key=key) == status(api, x_api_key=rotated.json()["key"]) == 200
        assert api.post(f"/admin/keys/{prefix}/revoke").json()["revoked"]
        wait_until(lambda: status(api, x_api_key=key) == 401, 5)
        assert (
            failure(api.post(f"/admin/keys/{prefix}/rotate"))
            == failure(api.post("/admin/keys", json={}))
            == (400, "bad_request")
        )
        assert failure(api.post("/admin/keys/0/revoke")) == (404, "not_found")
        expired = api.post("/admin/keys", json={"name": "old", "expires_at": "2020-01-01T00:00:00Z"}).json()["key"]
        assert status(api, x_api_key=expired) == 401


def test_the_commands_and_a_limit_across_workers(site):
    key, notice = site.command("keys", "create", "partner", "--rate-limit", 12).splitlines()
    with site.served(api_workers=2) as api, ThreadPoolExecutor(4) as pool:

        def get(_):
            return httpx.get(f"{api.base_url}/contracts", headers={"x-api-key": key}, trust_env=False, verify=False)

        replies = list(pool.map(get, range(24)))
        refused = [reply for reply in replies if reply.status_code != 200]
        assert len(refused) in (11, 12)  # One more token comes every five seconds.
        assert failure(refused[0]) == (429, "rate_limited")
        assert (refused[0].headers["x-ratelimit-limit"], refused[0].headers["x-ratelimit-remaining"]) == ("12", "0")
        assert 1 <= int(refused[0].headers["retry-after"]) <= 5
        assert api.post(CALL[0], json=CALL[1], headers={"x-api-key": key}).status_code == 200
        site.query("update lumen.buckets set counted_at = counted_at - interval '10 s'")
        assert get(0).status_code == 200
        assert f"{notice[-13:-1]}  active" in site.command("keys", "list")
        site.command("keys", "revoke", "partner")
        wait_until(lambda: get(0).status_code == 401, 4)


def test_a_generous_limit_is_not_exceeded(site):
    key = site.new_key(rate_limit_per_min=60_000)
    with site.api() as api:
        assert {status(api, x_api_key=key) for _ in range(5)} == {200}
    assert site.value("select tokens from lumen.buckets") == 60_000 - 10


@pytest.mark.parametrize(("trust", "expected"), [(False, [200, 429, 429, 429, 429]), (True, [200, 429, 200, 200, 429])])
def test_only_the_last_forwarded_address_counts_and_only_if_trusted(site, trust, expected):
    forwarded = ["192.0.2.1", "192.0.2.9, 192.0.2.1", "192.0.2.1, 192.0.2.2", "2001:db8::1", "2001:db8::2"]
    with site.api(anon_rate_limit_per_min=1, rate_limit_trust_xff=trust) as api:
        assert [status(api, x_forwarded_for=text) for text in forwarded] == expected
        assert {status(api, path) for path in PUBLIC} == {200}


def test_the_first_admin_key(new_site):
    site = new_site()
    path = first_admin_key(site.settings())
    assert (stat.S_IMODE(path.stat().st_mode), first_admin_key(site.settings())) == (0o600, path)
    with site.api() as api:
        assert len(api.get("/admin/keys", headers={"x-api-key": path.read_text().strip()}).json()["data"]) == 1


def test_a_rebound_name_does_not_reach_a_loopback_server(site):
    hosts = ["localhost:8080", "[::1]:8080", "rebound.example", "127.0.0.1.rebound.example", "api.example"]
    with site.api() as api:
        assert [status(api, host=host) for host in hosts] == [200, 200, 400, 400, 400]
        assert {status(api, path, host=hosts[2]) for path in PUBLIC} == {400}
    with site.api(api_allowed_hosts="API.example") as api:
        assert [status(api, host=host) for host in hosts] == [200, 200, 400, 400, 200]
    with site.api(api_bind_addr=WIDE) as api:
        assert {status(api, host=host) for host in hosts} == {200}


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [("", [None, None]), ("*", ["*", "*"]), ("https://app.example/, http://[::1]:3", ["https://app.example", None])],
)
def test_origins(site, allowed, expected):
    with site.api(cors_allowed_origins=allowed) as api:
        for origin, granted in zip(["https://app.example", "https://app.example.evil.example"], expected, strict=True):
            asked = {
                "origin": origin,
                "access-control-request-method": "POST",
                "access-control-request-headers": "x-api-key",
            }
            assert api.options(CALL[0], headers=asked).headers.get("access-control-allow-origin") == granted
            posted = api.post(CALL[0], json=CALL[1], headers={"origin": origin, "sec-fetch-site": "cross-site"})
            assert (posted.status_code, posted.headers.get("access-control-allow-origin")) == (
                200 if granted else 400,
                granted,
            )


def test_bodies_and_slow_statements(site):
    with site.served(api_workers=1, api_max_body_bytes=200_000) as api:
        api.headers["connection"] = "close"  # The server hangs up rather than read the rest of a refused body.
        assert failure(api.post(CALL[0], content=b" " * 200_001)) == (413, "bad_request")
        assert failure(api.post(CALL[0], content=iter([b" " * 100_000] * 3))) == (413, "bad_request")
        assert api.post(CALL[0], content=iter([b'{"function":', b'"decimals"}'])).json()["result"] == 6
        for body in (b"{", b"[" * 100_000, b"\xff", b'{"function": "\\ud800"}', b"[1]"):
            assert failure(api.post(CALL[0], content=body)) == (400, "bad_request")
    (site.folder / "timeouts.py").write_text(
        "from lumen_etl.plugin import hookimpl\n@hookimpl\n"
        "def register_routes(routes, query): routes.get('/sql/<text>')(lambda text: query(text))"
    )
    with site.api(plugins_dir=site.folder) as api:
        assert api.get("/sql/show statement_timeout").json() == [{"statement_timeout": "15s"}]
        assert failure(api.get("/sql/delete from lumen.contracts returning 1")) == (500, "internal_error")


def test_mounts(site):
    seen, go_on = [], threading.Event()

    def stage(request):
        seen.append((request.method, request.full_path, request.get_data(), dict(request.headers)))
        return Response((b"x" for _ in "12" if _ == "1" or go_on.wait(30)), 418, {"x-own": "1", "set-cookie": "a=b"})

    with (
        http_server(stage) as url,
        site.api(instance_mounts=f"stage={url}/, down=http://{unused_address()}", require_api_key=True) as api,
    ):
        assert api.get("/health").json()["mounts"] == {"stage": "/stage", "down": "/down"}
        headers = {
            "x-api-key": "theirs",
            "connection": "x-hop",
            "x-hop": "1",
            "cookie": "lumen_key=ours",
            "x-forwarded-for": "192.0.2.1",
        }
        with api.stream("PUT", "/stage/a%20b?c=%2B", content=b"body", headers=headers) as response:
            pieces = response.iter_raw()
            assert (response.status_code, response.headers["x-own"], next(pieces)) == (418, "1", b"x")
            assert "set-cookie" not in response.headers
            go_on.set()
            assert list(pieces) == [b"x"]
        assert seen[0][:3] == ("PUT", "/a b?c=%2B", b"body")
        assert [seen[0][3].get(name) for name in ("X-Api-Key", "X-Hop", "Cookie", "X-Forwarded-For")] == [
            "theirs",
            None,
            None,
            "127.0.0.1",
        ]
        assert api.get("/stage").status_code == 418
        assert failure(api.get("/down/health")) == (502, "bad_gateway")
    with pytest.raises(ConfigError, match="own paths"), site.api(instance_mounts=f"admin={url}"):
        pass
