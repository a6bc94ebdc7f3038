"""Plugins add to the API through `extend_api`, and the built-in ones have no other way."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import lumen_api
from lumen_etl import hookspecs
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins import discovery
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.plugin import api as plugin_api
from lumen_etl.store.schema.tables import RAW_TABLES
from lumen_etl.testing import Chain, account, contract, event, write_lake
from tests.docs.test_docs import python_examples
from tests.support import feeds
from tests.support.harness import failure, walk
from tests.support.receivers import followed
from tests.support.reference_pages import DOCS

TOKEN, OWNER = contract("token"), account("owner")
SPENDERS = [account("first spender"), account("second spender")]
# Runs a command as if no plugin package were installed. An import of a built-in plugin would fail.
WITHOUT_PACKAGES = """
import sys
sys.modules["lumen_plugins"] = None
from lumen_etl.pipeline.plugins import discovery
discovery.entry_points = lambda group: []
from lumen_etl.cli.main import main
main()"""


@pytest.fixture
def bare_site(site, monkeypatch):
    """A site without the built-in plugins, whose PLUGINS_DIR starts empty."""
    monkeypatch.setattr(discovery, "entry_points", lambda group: [])
    site.options["plugins_dir"] = site.folder / "plugins"
    site.options["plugins_dir"].mkdir()
    site.install()
    return site


def add_plugin(site, name, source):
    (site.options["plugins_dir"] / f"{name}.py").write_text(source)


def returning(extensions):
    """Returns the source of a plugin whose hook returns these extensions."""
    imports = "from lumen_etl.plugin import hookimpl\nfrom lumen_etl.plugin.api import *"
    return f"{imports}\n@hookimpl\ndef extend_api(): return [{extensions}]"


@contextmanager
def mcp_server(site, command=(sys.executable, "-c", WITHOUT_PACKAGES, "mcp")):
    """Yields the names of the server's tools, and a function that calls one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=site.environment(), cwd=site.folder, text=True, **pipes) as server:

        def send(method, **params):
            print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), file=server.stdin)
            server.stdin.flush()
            return json.loads(server.stdout.readline())["result"]

        def call(name, **arguments):
            return json.loads(send("tools/call", name=name, arguments=arguments)["content"][0]["text"])

        send("initialize", protocolVersion="2024-11-05", capabilities={}, clientInfo={"name": "test", "version": "1"})
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin, flush=True)
        yield {tool["name"] for tool in send("tools/list")["tools"]}, call


def tabs_of(page):
    return re.findall(r">(\w+)</a>", re.search(r'<nav class="tabs">.*?</nav>', page.text)[0])


def test_the_api_serves_the_rest_without_the_built_in_plugins(bare_site, moves_lake, receiver):
    site, expected = bare_site, [move for move in feeds.moves(10, 19) if move[1] == feeds.A]
    site.load(moves_lake, 10, 19)
    followed(site, 19)
    with site.api(webhook_allow_private_targets="loopback") as api:
        events = walk(api, f"/contracts/{feeds.A}/events", order="asc")
        assert [int(row["decoded_value"]) for row in events] == [move[4] for move in expected]
        fed = api.get("/v1/tables/events/rows", params={"from_ledger": 10, "contract_id": feeds.A, "limit": 100}).json()
        assert [row["event_id"] for row in fed["rows"]] == [row["event_id"] for row in events]
        assert failure(api.get(f"/contracts/{feeds.A}/interface")) == (404, "spec_unavailable")
        hook = api.post("/webhooks", json={"url": receiver.url}, headers={"x-api-key": site.new_key()})
        assert hook.raise_for_status().json()["active"]

        query = f'{{ events(contractId: "{feeds.A}", first: 1) {{ edges {{ node {{ ledger }} }} }} }}'
        assert api.post("/graphql", json={"query": query}).json()["data"]["events"]["edges"] == [
            {"node": {"ledger": 19}}
        ]
        fields = api.post("/graphql", json={"query": '{ __type(name: "Query") { fields { name } } }'}).json()
        assert {field["name"] for field in fields["data"]["__type"]["fields"]} == {
            "contracts",
            "events",
            "storageChanges",
            *("transaction", "transactions", "calls", "trades", "ledgers"),
        }

        assert tabs_of(api.get(f"/explorer/contracts/{feeds.A}")) == [
            "Overview",
            "Events",
            "Calls",
            "Interface",
            "Simulate",
        ]
        for page in f"accounts/{OWNER}", f"events/{events[0]['event_id']}", f"transactions/{events[0]['tx_hash']}":
            assert api.get(f"/explorer/{page}").status_code == 200
        assert "Most events" in api.get("/").text
        for path in "/transfers", "/swaps", f"/tokens/{feeds.A}", f"/contracts/{feeds.A}/state":
            assert failure(api.get(path)) == (404, "not_found")
        assert not re.search("transfers|swaps|balances|nfts", " ".join(api.get("/openapi.json").json()["paths"]))
    with mcp_server(site) as (tools, call):
        assert not tools & {"query_transfers", "query_swaps", "get_contract_state", "get_contract_data"}
        assert call("query_events", contract_id=feeds.A, limit=100)["count"] == len(expected)


def test_the_documented_plugin_adds_routes_a_tool_a_field_and_a_tab(bare_site):
    site, chain = bare_site, Chain()
    add_plugin(site, "approvals", python_examples("plugins.md")[0])
    add_plugin(site, "spenders", python_examples("plugin-routes.md")[0])
    described = f"{{{TOKEN!r}: {{'symbol': '<b>', 'decimals': 2}}}}"
    add_plugin(site, "names", returning(f"TokenSource(lambda reader, contracts: {described})"))
    lookup = f"lambda reader, parameters: reader.find('allowances', ['amount'], spender={SPENDERS[1:]})"
    add_plugin(site, "lookup", returning(f"route('/lookup')({lookup})"))
    site.catalog = load_catalog(site.options["plugins_dir"])
    for spender, amount in zip([*SPENDERS, SPENDERS[0]], (500, 700, 1234), strict=True):
        chain.close(event(TOKEN, ["approve", OWNER, spender], [amount, 0]))
    totals = [{"spender": SPENDERS[0], "total_amount": "1234"}, {"spender": SPENDERS[1], "total_amount": "700"}]

    with site.api() as api:
        assert api.get(f"/contracts/{TOKEN}/spenders").json() == {"data": []}
        site.load(write_lake(chain, site.folder / "lake"), 2, 4)
        assert api.get(f"/contracts/{TOKEN}/spenders").json() == {"data": totals}
        assert api.get("/lookup").json() == [{"amount": "700"}]
        assert failure(api.get(f"/contracts/{TOKEN}/spenders?limit=1")) == (400, "bad_request")
        assert failure(api.get("/contracts/nonsense/spenders")) == (400, "bad_request")

        path = f"/accounts/{SPENDERS[0]}/approvals"
        assert [row["amount"] for row in walk(api, path, limit=1)] == ["1234", "500"]
        filtered = api.get(f"/accounts/{OWNER}/approvals?min_amount=600")
        assert [row["amount"] for row in filtered.json()["data"]] == ["1234", "700"]
        assert (filtered.headers["x-lumen-complete"], filtered.headers["x-lumen-ledgers"]) == ("true", "2-4")
        document = api.get("/openapi.json").json()
        assert "min_amount" in {
            p["name"] for p in document["paths"]["/accounts/{address}/approvals"]["get"]["parameters"]
        }
        assert document["paths"]["/contracts/{contract_id}/spenders"]["get"]["summary"].startswith("The twenty")
        assert {"name": "Plugins"} in document["tags"]

        query = f'{{ spenders(token: "{TOKEN}") {{ spender total_amount: totalAmount }} }}'
        assert api.post("/graphql", json={"query": query}).json() == {"data": {"spenders": totals}}

        tab = api.get(f"/explorer/contracts/{TOKEN}/approvals")
        assert tabs_of(tab) == ["Overview", "Events", "Calls", "Approvals", "Interface", "Simulate"]
        assert re.findall(r'class="money">([\d.]+)', tab.text) == ["12.34", "7", "5"]
        assert "&lt;b&gt;" in tab.text
        assert "<b>" not in tab.text
    with mcp_server(site) as (tools, call):
        assert "top_spenders" in tools
        assert call("top_spenders", token=TOKEN) == {"spenders": totals}
        assert "invalid contract id" in call("top_spenders", token=OWNER)["error"]


def test_any_plugin_adds_to_any_page_and_a_failing_panel_costs_only_itself(bare_site, moves_lake):
    load = "lambda reader, request: {'asked': request, 'figures': [Figure('<i>', None)]}"
    kinds = "HomeSection", "ContractSection", "AccountSection", "AccountTab", "TransactionSection", "SearchSection"
    panels = [f"{kind}('ours', {load}, '{kind} of {{{{ address }}}} at {{{{ asked.ledger }}}}')" for kind in kinds]
    panels += [
        "ContractSection('failing', lambda reader, request: 1 / 0, '', 1)",
        f"ContractTab('rare', {load}, '', label='Seldom', applies=lambda reader, address: address == {feeds.B!r})",
    ]
    add_plugin(bare_site, "panels", returning(", ".join(panels)))
    bare_site.load(moves_lake, 10, 19)
    event = bare_site.rows("events")[0]
    with bare_site.api() as api:
        for path, expected in {
            "/": "HomeSection of",
            f"/explorer/contracts/{feeds.A}": f"ContractSection of {feeds.A}",
            f"/explorer/accounts/{OWNER}": f"AccountSection of {OWNER}",
            f"/explorer/accounts/{OWNER}/ours": f"AccountTab of {OWNER}",
            f"/explorer/transactions/{event['tx_hash']}": f"TransactionSection of {event['tx_hash']} at 10",
            "/explorer/search?q=<b>": "SearchSection of &lt;b&gt;",
        }.items():
            assert expected in api.get(path).raise_for_status().text
        pages = [api.get(f"/explorer/contracts/{contract}") for contract in (feeds.A, feeds.B)]
    assert ["Seldom" in tabs_of(page) for page in pages] == [False, True]
    assert all(text in pages[0].text for text in ("Internal error", "&lt;i&gt;", "Not known", "Latest events"))


@pytest.mark.parametrize(
    ("extensions", "message"),
    [
        ("TableRoute('/events/<contract_id>', 'events', '')", "GET /events/<contract_id> of .*odd.* is taken"),
        ("TableRoute('/a', 'events', ''), route('/a')(print)", "route /a of the plugin odd is taken"),
        ("ContractTab('call', print, '')", "explorer tab call of the plugin odd is taken"),
        ("AccountSection('x', print, '\\n{% if %}')", "template of the explorer section x, line 2"),
        ("GraphQLField('events', 'X', 'n: Int', print)", "GraphQL field events of the plugin odd is taken"),
        ("GraphQLField('x', 'X', 'n: Absent', print)", "GraphQL field or row type is not valid.*Absent"),
    ],
)
def test_an_extension_that_cannot_be_served_is_named(bare_site, extensions, message):
    add_plugin(bare_site, "odd", returning(extensions))
    with pytest.raises(PluginError, match=message), bare_site.api():
        pass


@pytest.mark.parametrize("faulty", ["1 / 0", "'text'", "TableRoute('/b/<address>', 'events', '')"])
def test_a_failing_hook_costs_only_its_own_extensions(bare_site, caplog, faulty):
    add_plugin(bare_site, "faulty", returning(f"TableRoute('/a', 'events', ''), {faulty}"))
    add_plugin(bare_site, "sound", returning("TableRoute('/c', 'events', '')"))
    with bare_site.api() as api:
        assert (api.get("/a").status_code, api.get("/c").json()["data"]) == (404, [])
    assert "extend_api of the plugin faulty failed" in caplog.text


def test_loading_plugins_and_their_extensions_imports_no_flask():
    program = """
import sys
from lumen_etl.pipeline.plugins.discovery import load_plugins
plugins = load_plugins()
assert not {"lumen_etl.plugin.api", "lumen_plugins.serving"} & sys.modules.keys()
assert [extension for plugin in plugins for extension in plugin.hooks.extend_api()]
assert not {"flask", "lumen_api"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_api_names_no_plugins_table():
    names = {spec.name for spec in load_catalog().specs} - {spec.name for spec in RAW_TABLES}
    # These are also the API's own words: for a template variable, its connections, and what `expiry` webhooks watch.
    names -= {"tokens", "pools", "lifetimes"}
    assert "transfers" in names
    pattern = re.compile(rf"\b({'|'.join(names)})\b|lumen_plugins")
    sources = [path for path in Path(lumen_api.__file__).parent.rglob("*") if path.suffix in (".py", ".html")]
    assert [(path.name, found[0]) for path in sources if (found := pattern.search(path.read_text()))] == []


def test_every_hook_and_public_name_is_documented():
    page = (DOCS / "plugin-routes.md").read_text() + (DOCS / "explorer.md").read_text()
    guide = (DOCS / "plugins.md").read_text()
    hooks = {name: item for name, item in vars(hookspecs).items() if hasattr(item, "lumen_etl_spec")}
    assert "extend_api" in hooks
    assert [name for name, hook in hooks.items() if not hook.__doc__ or f"`{name}(" not in guide] == []
    protocols = plugin_api.RowFinder, plugin_api.TableReader, plugin_api.History
    methods = [name for protocol in protocols for name in vars(protocol) if not name.startswith("_")]
    assert [name for name in (*plugin_api.__all__, *methods) if not re.search(rf"`[^`\n]*\b{name}\b", page)] == []
