"""Lists of latest values: their order, their cursors, and when they are complete."""

import pytest
from stellar_sdk import scval as sdk

from lumen_etl.store.postgres.database import connect
from lumen_etl.store.read import paging
from lumen_etl.store.retention.pruning import prune
from lumen_etl.testing import Chain, DevRpc, account, contract, instance, remove, transfer, write, write_lake
from tests.support.harness import failure, walk

COIN, CODE = contract("coin"), b"\7" * 32
HOLDERS = sorted(account(f"holder {number}") for number in range(10))
TOKENS = sorted(contract(f"token {number}") for number in range(6))
BALANCES = f"/tokens/{COIN}/balances"
AMOUNTS = dict(zip(HOLDERS, [5, 2**100, 70, 5, 900, 5, 8, 0, 31, 12], strict=True))


def metadata(symbol):
    return {"METADATA": {"decimal": sdk.to_uint32(6), "name": "A coin", "symbol": sdk.to_string(symbol)}}


@pytest.fixture(scope="module")
def holders_lake(tmp_path_factory):
    """The coin is made in ledger 10. Ledgers 11 to 20 each pay a holder, and 30 changes every balance."""
    chain = Chain(9)
    chain.close(*(transfer(token, *HOLDERS[:2], 1) for count, token in enumerate(TOKENS, 1) for _ in range(count)))
    chain.close(instance(COIN, CODE, metadata("C"), created=True))
    for holder, amount in AMOUNTS.items():
        chain.close(write(COIN, ["Balance", holder], amount))
    chain.close_empty(9)
    busy = [transfer(TOKENS[0], *HOLDERS[:2], 1)] * 20
    chain.close(*(write(COIN, ["Balance", holder], 1) for holder in HOLDERS), *busy)
    chain.close(remove(COIN, ["Balance", HOLDERS[0]]))
    return write_lake(chain, tmp_path_factory.mktemp("lake"))


def holders(rows):
    return [row["holder"] for row in rows]


def test_a_write_between_pages_loses_no_key(site, holders_lake):
    site.load(holders_lake, 9, 29)
    lists = [
        (BALANCES, {}, "holder", HOLDERS),
        (BALANCES, {"ledger": 25}, "holder", HOLDERS),
        ("/tables/balances", {}, "holder", HOLDERS),
        ("/contracts", {}, "contract_id", TOKENS),
    ]
    with site.api() as api:
        firsts = [api.get(path, params=params | {"limit": 3}).json() for path, params, *_ in lists]
        newest = api.get(f"/contracts/{COIN}/data", params={"limit": 3}).json()
        site.load(holders_lake, 30, 30)
        others = api.get(f"/contracts/{COIN}/data", params={"after": newest["next_cursor"]}).json()
        assert [row["key"][1] for row in newest["keys"]] == HOLDERS[:6:-1]
        assert sorted(row["key"][1] for row in others["keys"]) == HOLDERS[:7]
        for first, (path, params, key, expected) in zip(firsts, lists, strict=True):
            rest = api.get(path, params=params | {"after": first["next_cursor"]}).json()
            assert sorted(row[key] for row in first["data"] + rest["data"]) == expected, (path, params)


def test_sorts_and_their_cursors(site, holders_lake, monkeypatch):
    site.load(holders_lake, 9, 29)
    richest = sorted(HOLDERS, key=lambda holder: (AMOUNTS[holder], holder), reverse=True)
    with site.api() as api:
        assert holders(walk(api, BALANCES, sort="amount", limit=2)) == richest
        assert holders(walk(api, "/tables/balances", token=COIN, sort="amount", order="asc")) == richest[::-1]
        assert holders(walk(api, BALANCES, sort="ledger")) == HOLDERS[::-1]
        assert holders(api.get(BALANCES, params={"offset": 8}).json()["data"]) == HOLDERS[8:]
        # 0.3.0's cursors name a change, and go on by ledger.
        (seventh,) = walk(api, "/tables/balances", holder=HOLDERS[6])
        older = api.get(BALANCES, params={"after": f"{seventh['ledger']}:{seventh['change_id']}", "limit": 2}).json()
        rest = api.get(BALANCES, params={"after": older["next_cursor"]}).json()
        assert holders(older["data"] + rest["data"]) == HOLDERS[5::-1]
        by_amount = api.get(BALANCES, params={"sort": "amount", "limit": 1}).json()["next_cursor"]
        for path in (
            "/tables/balances?sort=amount",
            f"{BALANCES}?sort=authorized",
            f"{BALANCES}?sort=amount&ledger=25",
            f"{BALANCES}?sort=key&after={by_amount}",
            f"{BALANCES}?after={by_amount[:-9]}",
            f"/tables/tokens?after={older['next_cursor']}",
            f"/tables/transfers?after={by_amount}",
        ):
            assert failure(api.get(path)) == (400, "bad_request"), path

        monkeypatch.setattr(paging, "SCAN_SECS", 0)
        first = api.get(BALANCES, params={"min_amount": 9, "max_amount": 12, "limit": 1}).json()
        assert (first["data"], first["has_more"]) == ([], True)
        assert holders(walk(api, BALANCES, min_amount=9, max_amount=12, limit=1)) == HOLDERS[9:]

        site.load(holders_lake, 30, 31)
        assert holders(walk(api, "/tables/balances", token=COIN, sort="amount")) == HOLDERS[:0:-1]
        assert holders(walk(api, BALANCES, ledger=25, min_amount=71)) == [HOLDERS[1], HOLDERS[4]]


def test_a_list_is_complete_only_if_it_is_known_since_the_contracts_creation(site, holders_lake):
    site.load(holders_lake, 17, 29)
    with site.api() as api:

        def claims(**params):
            paths = BALANCES, f"/contracts/{COIN}/data", f"/tables/balances?contract_id={COIN}"
            responses = (api.get(api.base_url.join(path).copy_merge_params(params)) for path in paths)
            query = (
                f'{{ balances(contractId: "{COIN}", fromLedger: {params.get("from_ledger", "null")}) {{ complete }} }}'
            )
            in_graphql = api.post("/graphql", json={"query": query}).json()["data"]["balances"]["complete"]
            return {response.headers["x-lumen-complete"] == "true" for response in responses} | {in_graphql}

        assert api.get(BALANCES).headers["x-lumen-complete"] == "false"
        assert (len(walk(api, BALANCES)), claims(), claims(from_ledger=17)) == (4, {False}, {True})
        site.load(holders_lake, 11, 16)
        assert claims() == {False}
        site.load(holders_lake, 10, 10)
        assert (claims(), api.get(BALANCES).headers["x-lumen-ledgers"]) == ({True}, "10-29")
        assert api.get(f"/accounts/{HOLDERS[0]}/balances").headers["x-lumen-complete"] == "false"
        with connect(site.url) as connection:
            prune(connection, 20, 20)
        assert (len(walk(api, BALANCES)), claims()) == (10, {True})


@pytest.fixture
def fetched(site):
    """The coin's instance is older than the indexed ledger, and has been fetched. Its lake has a later one too."""
    chain = Chain()
    chain.close(instance(COIN, CODE, metadata("RPC")))
    chain.close(transfer(COIN, *HOLDERS[:2], 1))
    with DevRpc(chain) as rpc:
        site.load(None, 3, 3, rpc_url=rpc.url, contracts=[COIN])
        site.learn(rpc)
    chain.close(instance(COIN, CODE, metadata("NEW")))
    return write_lake(chain, site.folder / "lake")


def test_the_tables_routes_have_a_token_that_was_fetched_over_rpc(site, fetched):
    with site.api() as api:
        (token,) = walk(api, "/tables/tokens", symbol="RPC")
        assert token.items() >= {"contract_id": COIN, "decimals": 6, "ledger": 2, "ledger_closed_at": None}.items()
        (state,) = walk(api, f"/contracts/{COIN}/contract_state_latest")
        assert state["storage"] == api.get(f"/contracts/{COIN}/state").json()["versions"][0]["storage"]
        site.load(fetched, 4, 4)
        assert [row["symbol"] for row in walk(api, "/tables/tokens")] == ["NEW"]


def test_sql_has_a_token_that_was_fetched_over_rpc(site, fetched):
    query = "select contract_id, symbol, decimals, ledger from tokens"
    assert site.query(query) == [{"contract_id": COIN, "symbol": "RPC", "decimals": 6, "ledger": 2}]
    site.load(fetched, 4, 4)
    assert site.query(query) == [{"contract_id": COIN, "symbol": "NEW", "decimals": 6, "ledger": 4}]
