"""Every route, parameter, default and error code of the HTTP contract, and the document that describes them."""

import base64
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest
import yaml

from lumen_api.http.parameters import ContractPaging, Paging, TransactionFilters
from lumen_api.queries import interfaces
from lumen_etl.plugin.api import AsOfPaging
from lumen_etl.testing import account, contract
from lumen_etl.testing.economy import USERS, XLM
from lumen_etl.testing.showcase import BADGES, COIN, PAIR
from lumen_plugins.serving import storage
from tests.pipeline.test_plugins import simple
from tests.support import oracle
from tests.support.harness import MARKUP, failure

PLACED = "event_id contract_id ledger ledger_closed_at"
EVENT = f"{PLACED} tx_hash event_type topics value decoded_topics decoded_value event_name enriched"
EVENT += " in_successful_call paging_token created_at"
TRANSFER, SWAP = (
    f"{PLACED} from_addr to_addr amount kind",
    f"{PLACED} sender sell_token buy_token sell_amount buy_amount raw_event_name",
)
PAGE, ABSENT = "data has_more next_cursor", contract("absent")


@pytest.fixture(scope="module")
def api(showcase):
    with showcase[0].api() as client:
        yield client


@pytest.fixture(scope="module")
def events(showcase):
    return oracle.of_chain(showcase[1])[::-1]


@pytest.fixture(scope="module")
def names(showcase, events):
    key_hash = showcase[0].value(
        "select key_hash from contract_data where contract_id = %s group by 1 order by count(*) desc limit 1", COIN
    )
    own = {"user": USERS[0], "event": events[0]["event_id"], "tx": events[0]["tx_hash"], "key": key_hash}
    return own | {"xlm": XLM, "coin": COIN, "pair": PAIR, "badges": BADGES, "absent": ABSENT}


# A route; the fields of its body; where its rows are, and their fields; its default and greatest limit.
ROUTES = [
    (
        "/health",
        "status network network_passphrase last_processed_ledger chain_tip_ledger lag_ledgers "
        "seconds_since_cursor_update events_ingested_total errors_total version commit build_time",
        None,
        "",
        None,
    ),
    ("/contracts", "", "", "contract_id event_count first_seen_ledger last_seen_ledger", None),
    ("/contracts?after=", PAGE, "data", "contract_id event_count", (100, 1000)),
    ("/contracts/{xlm}/events", PAGE, "data", EVENT, (50, 1000)),
    ("/events/{event}", EVENT, None, "", None),
    ("/transactions/{tx}/events", "tx_hash count data has_more", "data", EVENT, (100, 1000)),
    ("/contracts/{xlm}/transfers", "", "", TRANSFER, (50, 1000)),
    ("/contracts/{xlm}/transfers?after=", PAGE, "data", TRANSFER, (50, 1000)),
    ("/transfers", "", "", TRANSFER, (50, 1000)),
    ("/accounts/{user}/transfers", PAGE, "data", TRANSFER, (50, 1000)),
    ("/contracts/{pair}/swaps", PAGE, "data", SWAP, (50, 1000)),
    ("/swaps", PAGE, "data", SWAP, (50, 1000)),
    ("/accounts/{user}/swaps", PAGE, "data", SWAP, (50, 1000)),
    ("/contracts/{badges}/nfts", PAGE, "data", f"{PLACED} event_kind from_addr to_addr token_id", (50, 1000)),
    ("/contracts/{absent}/liquidity", PAGE, "data", "", (50, 1000)),
    ("/contracts/{xlm}/stats", "data total", "data", "bucket count", None),
    ("/contracts/{coin}/interface", "contract_id has_events interface fetched_at", None, "", None),
    ("/contracts/{coin}/interface?version=1", "version wasm_hash observed_at ledger interface", None, "", None),
    (
        "/contracts/{coin}/interface/history",
        "contract_id count has_more next_cursor",
        "versions",
        "version wasm_hash previous_wasm_hash breaking observed_at diff",
        (50, 1000),
    ),
    ("/contracts/{coin}/interface/diff", "contract_id from to diff", None, "", None),
    ("/contracts/{coin}/functions", "contract_id functions", None, "", None),
    ("/contracts/{pair}/state", "contract_id count", "versions", "ledger storage captured_at", (1, 200)),
    (
        "/contracts/{coin}/data",
        "contract_id count",
        "keys",
        "key_hash ledger_key_hash key durability ledger value label captured_at",
        (100, 1000),
    ),
    (
        "/contracts/{coin}/data/{key}",
        "contract_id key_hash key durability label count",
        "versions",
        "ledger value captured_at",
        (1, 500),
    ),
    ("/tokens/{coin}", "name symbol decimals asset", None, "", None),
    ("/tokens/{coin}/balances", PAGE, "data", "holder amount as_of_ledger", (100, 1000)),
    ("/accounts/{user}/balances", f"{PAGE} left_out", "data", "contract_id amount as_of_ledger", (100, 1000)),
    ("/v1/tables", "tables", None, "", None),
]


@pytest.mark.parametrize(("path", "fields", "rows", "row_fields", "limits"), ROUTES, ids=[route[0] for route in ROUTES])
def test_a_route(api, names, path, fields, rows, row_fields, limits):
    url = httpx.URL(path.format(**names))

    def listed(**params):
        body = api.get(url.copy_merge_params(params)).raise_for_status().json()
        return body[rows] if rows else body

    assert failure(api.get(url.copy_merge_params({"unknown": "refused"}))) == (400, "bad_request")
    response = api.get(url).raise_for_status()
    assert set(fields.split()) <= set(response.json() if fields else ())
    assert not re.search(r'\d\d:\d\d:\d\d(\.0+Z|\+00:00)"', response.text)
    if rows is not None:
        # An account can hold tokens that are older than the first indexed ledger.
        assert response.headers["x-lumen-complete"] == ("false" if path == "/accounts/{user}/balances" else "true")
        assert not row_fields or set(row_fields.split()) <= listed()[0].keys()
    if limits:
        everything = listed(limit=10**30)
        assert (listed(), listed(limit=-1)) == (everything[: limits[0]], everything[:1])
        assert failure(api.get(url.copy_merge_params({"limit": "1.5"}))) == (400, "bad_request")


def test_limits_and_that_no_route_is_left_out(api):
    models = {
        Paging: (50, 1000),
        ContractPaging: (100, 1000),
        TransactionFilters: (100, 1000),
        interfaces.HistoryPaging: (50, 1000),
        storage.StateFilters: (1, 200),
        AsOfPaging: (100, 1000),
        storage.EntryFilters: (1, 500),
    }
    assert {model: (model().limit, model(limit=9999).limit) for model in models} == models
    tested = [re.sub(r"{\w+}", "*", route[0].partition("?")[0]) for route in ROUTES]
    elsewhere = ("/livez", "/readyz", "/metrics", "/graphql", "/admin", "/tables/", "/v1/", "/webhooks")
    tables = [table["name"] for table in api.get("/v1/tables").json()["tables"]]
    documented = {
        re.sub(r"{\w+}", "*", path)
        for path in api.get("/openapi.json").json()["paths"]
        if not path.startswith(elsewhere)
    }
    untested = {path.removeprefix("/contracts/*/") for path in documented - set(tested)} - set(tables)
    assert untested <= {
        "call",
        "simulate",
        "refresh",
        "sdk",
        "nfts/*/owner",
        "events/stream",
        "/transactions/*",
        "/accounts/*/activity",
        *("reserves", "call-stats", "/tokens/*/candles", "/tokens/*/markets", "/tokens/*/stats"),
        *("/busiest/tokens", "/busiest/pools", "/busiest/contracts"),
    }  # They have files of their own.


@pytest.mark.parametrize(
    ("path", "status", "code"),
    [
        *(
            (f"/contracts/{account('a')}/{route}", 400, "bad_request")
            for route in (
                "swaps",
                "nfts",
                "liquidity",
                "stats",
                "state",
                "data",
                "interface",
                "functions",
                "sdk",
                "balances",
            )
        ),
        ("/accounts/nobody/transfers", 400, "bad_request"),
        ("/contracts/{xlm}/stats?resolution=2h", 400, "bad_request"),
        ("/contracts/{xlm}/stats?bucket=week", 400, "bad_request"),
        ("/contracts/{xlm}/stats?window=12", 400, "bad_request"),
        ("/contracts/{xlm}/stats?group_by=ledger", 400, "bad_request"),
        ("/contracts/{xlm}/stats?from_ledger=2&to_ledger=1", 400, "bad_request"),
        ("/contracts/{xlm}/stats?from=2030-01-01T00:00:00Z&to=2020-01-01T00:00:00Z", 400, "bad_request"),
        ("/contracts/{pair}/swaps?offset=10001", 400, "bad_request"),
        ("/contracts/{pair}/swaps?after=1", 400, "bad_request"),
        ("/contracts/{coin}/state?ledger=soon", 400, "bad_request"),
        ("/contracts/{coin}/interface?version=x", 400, "bad_request"),
        ("/contracts/{pair}/interface/diff", 400, "bad_request"),
        ("/tables/transfers?amount=1.5", 400, "bad_request"),
        ("/contracts/{absent}/state", 404, "not_found"),
        ("/contracts/{absent}/data", 404, "not_found"),
        ("/contracts/{absent}/interface", 404, "not_found"),
        ("/contracts/{coin}/sdk?version=3", 404, "not_found"),
        ("/contracts/{xlm}/interface/diff", 404, "not_found"),
        ("/tables/event_context", 404, "not_found"),
        (f"/contracts/{MARKUP}/interface", 404, "spec_unavailable"),
        ("/contracts/{coin}/state?ledger=9999", 409, "not_indexed"),
        ("/contracts/{xlm}/functions", 422, "sac_not_supported"),
    ],
)
def test_an_error(api, names, path, status, code):
    assert failure(api.get(path.format(**names))) == (status, code)


@pytest.mark.parametrize(
    ("params", "bucket", "matches"),
    [
        ({}, "%Y-%m-%d 00:00:00+00", lambda row: True),
        (
            {"resolution": "1m", "from_ledger": 530, "to_ledger": 560},
            "%Y-%m-%d %H:%M:00+00",
            lambda row: 530 <= row["ledger"] <= 560,
        ),
        ({"resolution": "1M", "window": "9999w"}, "%Y-%m-01 00:00:00+00", lambda row: True),
        ({"resolution": "1w"}, "%Y-%m-11 00:00:00+00", lambda row: True),
        ({"resolution": "hour"}, "%Y-%m-%d %H:00:00+00", lambda row: True),
        ({"bucket": "hour", "from": "2027-01-15T08:45:00Z"}, "%Y-%m-%d %H:00:00+00", lambda row: row["ledger"] >= 541),
        ({"bucket": "ledger", "to": "2027-01-15T08:45:00Z"}, None, lambda row: row["ledger"] <= 541),
    ],
)
def test_stats(api, events, params, bucket, matches):
    expected = {}
    for row in (row for row in events if row["contract_id"] == XLM and matches(row)):
        name = row["ledger_closed_at"].strftime(bucket) if bucket else str(row["ledger"])
        expected.setdefault(name, Counter())[row["event_name"]] += 1
    body = api.get(f"/contracts/{XLM}/stats", params={"group_by": "event_name", **params}).json()
    assert body["data"] == [{"bucket": name, "count": own.total(), "breakdown": own} for name, own in expected.items()]
    assert (
        api.get(f"/contracts/{XLM}/stats", params=params).json()["total"]
        == body["total"]
        == sum(own.total() for own in expected.values())
    )


def test_long_stats_stop_and_say_where_to_go_on(api, monkeypatch):
    monkeypatch.setattr("lumen_api.queries.stats.MAX_SECS", 0)
    first = api.get(f"/contracts/{XLM}/stats?bucket=ledger").json()
    assert (first["has_more"], first["next_to_ledger"], first["data"][-1]["bucket"]) == (True, 559, "560")


def test_a_list_says_whether_its_ledgers_are_indexed(site, lake, chain):
    site.load(lake, 10, 29)
    site.load(lake, 50, 69, contracts=[XLM])
    with site.api() as api:

        def extent(path=f"/contracts/{XLM}/events", **params):
            headers = api.get(path, params=params).headers
            return headers["x-lumen-complete"], headers["x-lumen-ledgers"]

        assert extent(limit=1000) == ("false", "10-69")
        assert extent(limit=1) == ("true", "69-69")
        assert extent(from_ledger=50, limit=1000) == ("true", "50-69")
        assert extent(to_ledger=29, limit=1000) == ("true", "10-29")
        assert extent(from_ledger=5, to_ledger=29, limit=1000) == ("false", "5-29")
        assert extent(from_ledger=60, to_ledger=70) == ("false", "60-70")
        assert extent(since="2027-01-15T08:03:20Z", limit=1000) == ("false", "30-69")  # That time is in the gap.
        assert (
            extent(f"/contracts/{ABSENT}/swaps", from_ledger=50)
            == extent("/swaps", from_ledger=50)
            == ("false", "50-69")
        )
        assert extent(f"/contracts/{ABSENT}/swaps", to_ledger=29) == ("true", "10-29")
        swaps = next(table for table in api.get("/v1/tables").json()["tables"] if table["name"] == "swaps")
        assert swaps["coverage"] == [
            {"contract_id": None, "ranges": [{"from_ledger": 10, "to_ledger": 29}]},
            {"contract_id": XLM, "ranges": [{"from_ledger": 50, "to_ledger": 69}]},
        ]


def test_old_cursors_and_offsets_work_on_every_table(api):
    rows = api.get("/swaps").json()["data"]
    cursor = base64.b64encode(f"{rows[1]['ledger']}|{rows[1]['event_id']}".encode()).decode()
    by_offset = api.get("/swaps?offset=2")
    assert (
        api.get("/swaps", params={"after": cursor, "offset": 9}).json()["data"] == by_offset.json()["data"] == rows[2:]
    )
    assert by_offset.headers["deprecation"] == "true"


def test_every_metric_and_those_that_the_alerts_use(api):
    api.get(f"/contracts/{COIN}/events?limit=3")
    api.get("/no/such/path")
    text = api.get("/metrics").text
    served = set(re.findall(r"^lumenqraph_(\w+)", text, re.MULTILINE))
    assert served >= {
        *(
            f"indexer_{name}"
            for name in (
                "lag_ledgers",
                "ingested_total",
                "errors_total",
                "last_processed_ledger",
                "chain_tip_ledger",
                "lag_seconds",
            )
        ),
        *(
            f"{name}_total"
            for name in ("events", "api_requests", "events_enriched", "events_not_enriched", "spec_fetch_failures")
        ),
        *(f"rpc_{name}_total" for name in ("calls", "errors", "errors_32001")),
        *(f"webhook_{name}" for name in ("pending_backlog", "oldest_pending_age_seconds", "failed_total")),
        *("http_request_duration_ms_bucket", "http_request_status", "table_lag_ledgers", "gap_ledgers"),
    }
    assert COIN not in text
    assert "/no/such" not in text
    (group,) = yaml.safe_load((Path(__file__).parents[2] / "deploy/alerts.yml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"lumenqraph_(\w+)", rule["expr"])}
    assert {"indexer_lag_ledgers", "gap_ledgers", "table_failures_total"} <= used <= served


def test_a_failing_plugin_shows_in_the_metrics(site, lake):
    site.install(simple(lambda events: 1 / (25 not in events["ledger"]) and events.with_columns(n=1)))
    site.load(lake, 2, 30)
    with site.api() as api:
        lines = api.get("/metrics").text.splitlines()
    for name, value in {"table_failures_total": 1, "table_lag_ledgers": 11, "gap_ledgers": 11}.items():
        assert f'lumenqraph_{name}{{table="simple"}} {value}.0' in lines
        assert f'lumenqraph_{name}{{table="events"}} 0.0' in lines


def test_schemathesis_finds_no_server_error_and_no_mismatch(showcase, api, names, tmp_path):
    """Addresses are given, since no generator finds a checksum."""
    (tmp_path / "schemathesis.toml").write_text(
        f"""[dictionaries.contracts]\nvalues = {[COIN, PAIR, XLM, BADGES]}
[dictionaries.accounts]\nvalues = {[USERS[0], PAIR]}
        [parameters]
        "query.wait" = 0
        "path.contract_id" = {{ dictionary = "contracts", probability = 0.95 }}
        "path.address" = {{ dictionary = "accounts", probability = 0.95 }}
        "path.key_hash" = "{names["key"]}"\n"path.event_id" = "{names["event"]}"\n"path.tx_hash" = "{names["tx"]}"
        """
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    alike = "^/(tables|contracts/{contract_id})/(balance_changes|contract_|pool|nft_|storage_|liquidity_events|tokens)"
    options = [
        "--checks",
        checks,
        "--phases",
        "fuzzing",
        "--max-examples",
        os.environ.get("LUMEN_TEST_EXAMPLES", "8"),
        "--seed",
        "1",
        "--no-color",
    ]
    options += [
        "--exclude-path-regex",
        f"{alike}|stream|/test$",
        "--suppress-health-check",
        "all",
        "--generation-database",
        "none",
    ]
    key = showcase[0].new_key(scopes=["admin"])
    result = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{api.base_url}/openapi.json",
            "-H",
            f"x-api-key: {key}",
            *options,
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert int(re.search(r"Tested: (\d+)", result.stdout)[1]) >= 35
