"""Every filter of every table gives what plain SQL gives, through each interface. Every list pages beside a writer."""

import json
import re
import subprocess
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from lumen_api.database_access import DatabaseAccess
from lumen_api.extensions import Extensions
from lumen_api.webhooks.queueing import Queuer
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.store.postgres.database import open_database
from lumen_etl.testing import write_lake
from lumen_etl.testing.economy import XLM
from lumen_etl.testing.showcase import BADGES, COIN, PAIR
from tests.api.test_feed import drain
from tests.support.feeds import client_of
from tests.support.filter_cases import FIRST, LAST, LOADED, PEOPLE, SHOPS, Case, as_text, busy_chain, cases_of, catalog
from tests.support.harness import COMMAND, walk

SHOP, PERSON = SHOPS[1], PEOPLE[0]
# The routes besides `/tables/TABLE` and `/contracts/CONTRACT/TABLE`, with what each selects.
OTHER_ROUTES = {
    "events": {f"/contracts/{XLM}/events": f"contract_id = '{XLM}'"},
    "transfers": {"/transfers": "true", f"/accounts/{PERSON}/transfers": f"'{PERSON}' in (from_addr, to_addr)"},
    "swaps": {"/swaps": "true", f"/contracts/{PAIR}/swaps": f"contract_id = '{PAIR}'"},
    "nft_events": {f"/contracts/{BADGES}/nfts": f"contract_id = '{BADGES}'"},
    "liquidity_events": {f"/contracts/{SHOP}/liquidity": f"contract_id = '{SHOP}'"},
    "sales": {f"/contracts/{SHOP}/sales": f"contract_id = '{SHOP}'"},
    "last_sales": {f"/contracts/{SHOP}/last_sales": f"contract_id = '{SHOP}'"},
}
VALUE_ROUTES = {
    f"/tokens/{SHOP}/balances": ("balances", "data", f"contract_id = '{SHOP}'"),
    f"/accounts/{PERSON}/balances": ("balances", "data", f"holder = '{PERSON}'"),
    f"/contracts/{SHOP}/data": ("contract_data_latest", "keys", f"contract_id = '{SHOP}'"),
}
EVERYTHING = Case({}, "true", [])


def listed_tables(api):
    """Leaves out the totals by minute or day, of which these few ledgers give too few rows to filter."""
    return [table for table in api.get("/v1/tables").json()["tables"] if "bucket" not in table["key"]]


def camel(name):
    return re.sub("_([a-z])", lambda match: match[1].upper(), name)


class Table:
    def __init__(self, site, described):
        self.site, self.name, self.is_latest = site, described["name"], described["kind"] != "append"
        self.kinds = {column["name"]: column["type"] for column in described["columns"]}
        self.identity = [*([] if self.is_latest else [described["columns"][0]["name"]]), *described["key"]]
        self.cases = list(cases_of(site, described))
        self.answers = [self.expected(case) for case in self.cases]

    def expected(self, case, within="true"):
        """In ascending order."""
        columns = ", ".join(f'"{column}"' for column in self.identity)
        query = f"select {columns} from {self.name} where ({case.sql}) and {within} order by {columns}"
        rows = self.connection.execute(query, case.parameters or None)
        return [tuple(as_text(value, "") for value in row) for row in rows]

    @property
    def connection(self):
        return self.site.connection

    def ids(self, rows, spell=str, **known):
        return [tuple(as_text((known | row)[spell(column)], "") for column in self.identity) for row in rows]

    def in_default_order(self, ascending):
        return ascending if self.is_latest else ascending[::-1]


@pytest.fixture(scope="module")
def busy_lake(tmp_path_factory):
    return write_lake(busy_chain(), tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="module")
def loaded(new_site, busy_lake):
    """The site, its API and its tables."""
    site = new_site()
    site.catalog = catalog()
    site.load(busy_lake, FIRST, LOADED)
    with site.api() as api, open_database(site.settings()) as database, database.connect() as site.connection:
        yield site, api, [Table(site, described) for described in listed_tables(api)]


def each_case(tables, *, only_fed=False):
    for table in tables:
        if not (only_fed and table.is_latest):
            yield from ((table, *pair) for pair in zip(table.cases, table.answers, strict=True))


def test_the_cases_are_of_every_documented_filter_and_most_of_them_narrow(loaded):
    _, api, tables = loaded
    paths = api.get("/openapi.json").json()["paths"]
    assert {table.name for table in tables} > {"events", "balances", "pools", "sales", "last_sales"}
    for table in tables:
        documented = {parameter["name"] for parameter in paths[f"/tables/{table.name}"]["get"]["parameters"]}
        tried = {name for case in table.cases for name in case.wanted}
        assert documented - tried - {"cursor"} == {"limit", "offset", "after", "order", "sort"}, table.name
        total = len(table.expected(EVERYTHING))
        assert sum(0 < len(answer) < total for answer in table.answers) > len(table.cases) / 3, table.name


def test_rest(loaded):
    _, api, tables = loaded
    for table, case, expected in each_case(tables):
        path, limit = f"/tables/{table.name}", len(expected) // 2 + 1 if len(case.wanted) > 1 else 1000
        assert table.ids(walk(api, path, limit=limit, order="asc", **case.wanted)) == expected, (path, case)
        assert table.ids(walk(api, path, limit=limit, order="desc", **case.wanted)) == expected[::-1], (path, case)


def test_the_other_routes_and_the_client(loaded):
    _, api, tables = loaded
    for table, case, _ in each_case(tables):
        for path, within in OTHER_ROUTES.get(table.name, {}).items():
            named = case.wanted.get("contract_id")
            if named and path.startswith("/contracts") and path.split("/")[2] not in named:
                assert api.get(path, params=case.wanted).status_code == 400
            else:
                expected = table.in_default_order(table.expected(case, within))
                assert table.ids(walk(api, path, limit=1000, **case.wanted)) == expected, (path, case)
    with client_of(api) as client:
        for table, case, expected in each_case(table for table in tables if table.name == "sales"):
            assert table.ids(client.rows("sales", order="asc", **case.wanted)) == expected, case


def test_the_routes_of_values_now_and_as_of_a_ledger(loaded):
    _, api, tables = loaded
    for path, (name, rows, within) in VALUE_ROUTES.items():
        for table, case, _ in each_case(table for table in tables if table.name == name):
            named = case.wanted.get("contract_id") or case.wanted.get("token")
            if "ledger" in case.wanted or (named and SHOP in path and SHOP not in named):
                continue
            for as_of in ({}, {"ledger": LOADED}):
                found = api.get(path, params=case.wanted | as_of | {"order": "asc"})
                found = [] if found.status_code == 404 else found.json()[rows]
                assert table.ids(found, contract_id=SHOP) == table.expected(case, within), (path, case, as_of)


def test_the_feed(loaded):
    _, api, tables = loaded
    for table, case, expected in each_case(tables, only_fed=True):
        path = f"/v1/tables/{table.name}/rows"
        for as_columns in (False, True):
            assert table.ids(drain(api, path=path, as_columns=as_columns, **case.wanted)[0]) == expected, (path, case)
    # Beside a label for every row, SQL cannot narrow, so the rows' own tests decide.
    for table in (table for table in tables if not table.is_latest):
        for start in range(0, len(table.cases), 7):
            filters = {str(n): case.wanted for n, case in list(enumerate(table.cases))[start : start + 7]}
            rows = drain(api, path="/v1/rows", table=table.name, filters=filters | {"all": {}})[0]
            for label, wanted in filters.items():
                found = table.ids(row for row in rows if label in row["labels"])
                assert found == table.answers[int(label)], (table.name, wanted)


def test_graphql(loaded):
    _, api, tables = loaded
    fields = '{ __type(name: "Query") { fields { name args { name type { name ofType { ofType { name } } } } } } }'
    schema = api.post("/graphql", json={"query": fields}).json()["data"]["__type"]["fields"]
    types = {field["name"]: {argument["name"]: argument["type"] for argument in field["args"]} for field in schema}

    def literal(text, kind):
        return text if kind in ("Long", "Int", "Float", "Boolean") else json.dumps(text)

    for table, case, expected in each_case(tables):
        field, given = camel(table.name) + "Rows" * (table.name in ("contract_state", "contract_data")), []
        for name, value in case.wanted.items():
            kind = types[field][camel(name)]["name"]
            if isinstance(value, list):
                given.append(f"{camel(name)}In: [{', '.join(literal(one, kind) for one in value)}]")
            else:
                given.append(f"{camel(name)}: {literal(value, kind)}")
        query = f"""query($after: String) {{ rows: {field}(first: 200, after: $after, order: asc, {" ".join(given)}) {{
                    edges {{ node {{ {" ".join(map(camel, table.identity))} }} }}
                    pageInfo {{ hasNextPage endCursor }} }} }}"""
        found, page = [], {"hasNextPage": True, "endCursor": None}
        while page["hasNextPage"]:
            body = api.post("/graphql", json={"query": query, "variables": {"after": page["endCursor"]}}).json()
            assert "errors" not in body, (query, body)
            found, page = found + [e["node"] for e in body["data"]["rows"]["edges"]], body["data"]["rows"]["pageInfo"]
        assert table.ids(found, camel) == expected, query


def test_mcp(loaded):
    site, _, tables = loaded
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "mcp"], env=site.environment(), cwd=site.folder, **pipes) as server:
        tell = partial(print, file=server.stdin, flush=True)

        def send(method, **params):
            tell(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
            return json.loads(server.stdout.readline())["result"]

        send("initialize", protocolVersion="2024-11-05", capabilities={}, clientInfo={"name": "test", "version": "1"})
        tell(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}))
        schemas = {tool["name"]: tool["inputSchema"]["properties"] for tool in send("tools/list")["tools"]}
        assert {"to", "to_addr", "min_amount", "order"} <= schemas["query_transfers"].keys()
        for table, case, expected in each_case(tables):
            found, after = [], ""
            while after is not None:
                arguments = case.wanted | {"table": table.name, "limit": 200, "after": after}
                page = json.loads(send("tools/call", name="query_table", arguments=arguments)["content"][0]["text"])
                assert "error" not in page, (arguments, page)
                found, after = found + page["rows"], page["next_cursor"]
            assert table.ids(found) == table.in_default_order(expected), arguments


def test_webhooks(loaded, monkeypatch):
    # A round that runs out of time leaves some subscriptions for the dispatcher's next tick.
    monkeypatch.setattr("lumen_api.webhooks.queueing._CATCH_UP_SECS", 60)
    site, api, tables = loaded
    subscribed, headers = {}, {"x-api-key": site.new_key()}
    for table, case, expected in each_case(tables, only_fed=True):
        terms = {"url": "https://example.com/never-sent", "kind": "table", "table": table.name, "since": FIRST}
        made = api.post("/webhooks", json=terms | {"filter": case.wanted}, headers=headers)
        assert made.is_success, (case, made.text)
        subscribed[made.json()["id"]] = table, case, expected
    # No dispatcher runs, so the deliveries stay in their queue.
    with (
        open_database(site.settings()) as database,
        closing(DatabaseAccess.open(database, Extensions.load(load_plugins()))) as db,
    ):
        queuer = Queuer(db)
        while queuer.advance():
            pass
    queued = defaultdict(list)
    for subscription, body in site.connection.execute("select subscription_id, body from lumen.deliveries order by id"):
        queued[str(subscription)].append(json.loads(body))
    for subscription, (table, case, expected) in subscribed.items():
        assert table.ids(queued[subscription]) == expected, (table.name, case)


def test_every_list_gives_each_key_once_while_a_writer_runs(site, busy_lake):
    site.catalog = catalog()
    site.load(busy_lake, FIRST, LOADED)
    with site.api() as api, site.pipeline(lake_url=str(busy_lake)) as pipeline, ThreadPoolExecutor(1) as writer:
        keys = {
            table["name"]: table["key"] if table["kind"] != "append" else [table["columns"][0]["name"], *table["key"]]
            for table in listed_tables(api)
        }
        # A key of `last_sales` moves between contracts, so it is not in one contract's list throughout.
        routes = {name: paths for name, paths in OTHER_ROUTES.items() if name != "last_sales"}
        lists = [(f"/tables/{name}", {}, "data", key) for name, key in keys.items()]
        lists += [(path, {}, "data", keys[name]) for name, paths in routes.items() for path in paths]
        for path, (name, rows, _) in (VALUE_ROUTES | {f"/tokens/{COIN}/balances": ("balances", "data", "")}).items():
            key = [column for column in keys[name] if column != "contract_id" or "/accounts" in path]
            lists += [(path, as_of, rows, key) for as_of in ({}, {"ledger": LOADED - 5})]
        lists += [
            (path, params | {"order": order}, *rest) for path, params, *rest in lists for order in ("asc", "desc")
        ]
        lists.append(("/contracts", {}, "data", ["contract_id"]))

        def identities(rows, key):
            return [tuple(str(row[column]) for column in key) for row in rows]

        before = [identities(walk(api, path, rows, limit=1000, **params), key) for path, params, rows, key in lists]
        found, cursors = [[] for _ in lists], dict.fromkeys(range(len(lists)), "")
        for first in range(LOADED + 1, LAST + 100, 9):
            written = None
            for number, cursor in list(cursors.items()):
                path, params, rows, key = lists[number]
                page = api.get(path, params=params | {"after": cursor, "limit": len(before[number]) // 4 + 1})
                found[number] += identities(page.raise_for_status().json()[rows], key)
                cursors[number] = page.json()["next_cursor"]
                if not written and first + 8 <= LAST:
                    written = writer.submit(site.run, pipeline, first, first + 8)
            cursors = {number: cursor for number, cursor in cursors.items() if cursor}
            if written:
                written.result()
        assert not cursors
    for own, expected, given in zip(lists, before, found, strict=True):
        assert len(expected) > 1, own
        assert set(expected) <= set(given), own
        assert max(Counter(given).values()) == 1, own
