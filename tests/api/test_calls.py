"""`/call`, `/simulate` and the generated TypeScript client."""

import json
import shutil
import subprocess

import pytest
from stellar_sdk import MuxedAccount, xdr
from stellar_sdk import scval as sdk

from lumen_etl.contracts.typescript import client_source
from lumen_etl.contracts.wasm import read_code
from lumen_etl.testing import (
    Chain,
    ContractError,
    DevRpc,
    Returns,
    account,
    contract,
    event,
    instance,
    remove,
    transfer,
    upload,
    wasm,
    wasm_hash,
    write,
    write_lake,
)
from lumen_etl.testing.economy import USDC, USDC_ASSET
from tests.contracts.test_specs import TYPES
from tests.support.harness import failure

ECHO, INNER, A, B = contract("echo"), contract("inner"), account("a"), account("b")
ECHOED = {
    "lot": ("Lot", {"id": 1, "note": "é", "owner": A}),
    "pair": ("Pair", [str(-(2**127)), "High"]),
    "tier": ("Tier", "Low"),
    "steps": ("Vec<Step>", ["Idle", {"Bid": [A, "High"]}, {"Next": [{"Ask": [[1, 2]]}]}]),
    "by_name": ("Map<Symbol, u128>", {"a": str(2**128 - 1), "b": "0"}),
    "by_number": ("Map<u32, Option<Tier>>", [{"key": 1, "val": None}, {"key": 2, "val": "Low"}]),
    "maybe": ("Option<i256>", str(-(2**255))),
    "wide": ("(u256, BytesN<2>, bool)", [str(2**256 - 1), "0xab01", True]),
    "delete": ("Option<u32>", None),
}


def hostile_entries():
    """Names and docs that a compiler could take for code."""
    u32, doc = (
        xdr.SCSpecTypeDef(xdr.SCSpecType.SC_SPEC_TYPE_U32),
        b"*/ throw 1; /* \"'`${x}\n// @ts-expect-error\n\xe2\x80\xa8\xff\\",
    )
    odd = [b'a"b', b"a'b */", b"class", b"__proto__", b"new", b"", b"a\nb", b"1x", b"class"]
    for name in (*odd, b"constructor", b"then", b"then_", b"invoke", b"contractId", b"toString"):
        inputs = [xdr.SCSpecFunctionInputV0(doc, field, u32) for field in odd]
        yield xdr.SCSpecEntry(
            xdr.SCSpecEntryKind(0), function_v0=xdr.SCSpecFunctionV0(doc, xdr.SCSymbol(name), inputs, [u32])
        )
    for name in (*odd, b"Error", b"Promise", b"Record", b"string", b"ContractClient", b"Address", b"a_b", b"Response"):
        fields = [
            xdr.SCSpecUDTStructFieldV0(doc, field, xdr.SCSpecTypeDef(xdr.SCSpecType(2000), udt=xdr.SCSpecTypeUDT(name)))
            for field in odd
        ]
        yield xdr.SCSpecEntry(xdr.SCSpecEntryKind(1), udt_struct_v0=xdr.SCSpecUDTStructV0(doc, b"", name, fields))
    cases = [xdr.SCSpecUDTEnumCaseV0(doc, name, xdr.Uint32(1)) for name in odd]
    yield xdr.SCSpecEntry(xdr.SCSpecEntryKind(3), udt_enum_v0=xdr.SCSpecUDTEnumV0(doc, b"", b"Odd", cases))
    yield from ("struct Loop { 0: Option<Loop> }", "union None {  }", "f(a: Val, b: Missing) -> Error")


MODULE = wasm(
    *(f"{name}(value: {declared}) -> {declared}" for name, (declared, _) in ECHOED.items()),
    "transfer(from: Address, to: Address, amount: i128)",
    "risky(code: u32) -> Result<Tier, Fault>",
    "count() -> u32",
    "then() -> u32",
    "Moved(from: Address @topic, to: Address @topic, amount: i128 @data) [single] topics (transfer)",
    *TYPES,
)


def risky(code):
    if number := sdk.from_uint32(code):
        raise ContractError(min(number, 4), INNER if number == 5 else None)
    return sdk.to_uint32(7)


def pay(sender, recipient, amount):
    swap = {"caller": sender, "token_in": ECHO, "token_out": USDC, "token_amount_in": amount, "token_amount_out": 3}
    effects = [
        event(ECHO, ["transfer", sender, recipient], amount),
        transfer(USDC, A, B, 3, asset=USDC_ASSET),
        event(INNER, ["POOL", "swap"], swap),
        write(ECHO, ["Balance", recipient], amount),
        remove(ECHO, ["Balance", sender]),
        instance(ECHO, wasm_hash(MODULE), {"Paid": True}),
    ]
    return Returns(None, effects)


@pytest.fixture(scope="module")
def world(new_site):
    site, chain, inner = new_site(), Chain(), wasm("error enum Own { Deeper = 4 }")
    chain.close(
        upload(MODULE),
        upload(inner),
        instance(ECHO, wasm_hash(MODULE)),
        instance(INNER, wasm_hash(inner)),
        write(ECHO, ["Balance", A], 5),
    )
    site.load(write_lake(chain, site.folder / "lake"), 2, 2)
    with DevRpc(chain) as rpc, site.api(rpc_url=rpc.url) as api:
        rpc.functions |= {(ECHO, name): lambda value: value for name in ECHOED}
        rpc.functions |= {(ECHO, "risky"): risky, (ECHO, "transfer"): pay, (ECHO, "then"): lambda: sdk.to_uint32(1)}
        rpc.functions[ECHO, "count"] = lambda: sdk.to_uint32(rpc.calls["simulateTransaction"])
        yield site, rpc, api


def call(api, function, args=None, route="call", **more):
    return api.post(f"/contracts/{ECHO}/{route}", json={"function": function, "args": args, **more})


def test_functions(world):
    functions = {f["name"]: f for f in world[2].get(f"/contracts/{ECHO}/functions").json()["functions"]}
    assert functions["risky"] == {
        "name": "risky",
        "inputs": [{"name": "code", "type": "u32"}],
        "outputs": ["Result<Tier, Fault>"],
        "is_view": True,
    }
    assert not functions["transfer"]["is_view"]


def test_a_call_sends_an_unsigned_transaction_and_names_the_result(world, monkeypatch):
    _, rpc, api = world
    sent, answer, source = [], rpc.answer, MuxedAccount(A, 5).account_muxed
    monkeypatch.setattr(rpc, "answer", lambda method, params: sent.append(params) or answer(method, params))
    assert call(api, "risky", [0], source_account=source).json() == {
        "contract_id": ECHO,
        "function": "risky",
        "result": "High",
        "result_type": "Result<Tier, Fault>",
        "simulated_at_ledger": 2,
    }
    envelope = xdr.TransactionEnvelope.from_xdr(sent[-1]["transaction"]).v1
    assert (envelope.signatures, envelope.tx.fee.uint32, envelope.tx.seq_num.sequence_number.int64) == ([], 0, 0)
    assert MuxedAccount.from_xdr_object(envelope.tx.source_account).account_muxed == source


def test_answers_are_cached_by_source_until_a_refresh(world):
    api = world[2]
    first = call(api, "count").json()["result"]
    assert [call(api, "count").json()["result"], call(api, "count", source_account=A).json()["result"]] == [
        first,
        first + 1,
    ]
    api.post(f"/contracts/{ECHO}/refresh").raise_for_status()
    assert call(api, "count").json()["result"] == first + 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"function": "absent"}, 'contract has no function named "absent"'),
        ({"function": "lot"}, 'missing argument "value"'),
        ({"function": "count", "args": [1]}, "count takes 0 arguments, and 1 were given"),
        ({"function": "count", "args": {"x": 1}}, 'unexpected argument "x"'),
        ({"function": "count", "args": 5}, "args must be an object, an array or null"),
        ({"function": "transfer", "args": [A, "nobody", 1]}, 'argument "to": invalid address strkey'),
        ({"function": "count", "source_account": ECHO}, "source_account: expected a G… or M… strkey"),
        ({"args": []}, "function: Field required"),
    ],
)
def test_bad_calls_never_reach_the_network(world, body, message):
    _, rpc, api = world
    before = rpc.calls.total()
    assert api.post(f"/contracts/{ECHO}/call", json=body).json() == {"code": "bad_request", "error": message}
    assert rpc.calls.total() == before


@pytest.mark.parametrize(("code", "name", "raiser"), [(4, "Closed", ECHO), (5, "Deeper", INNER), (3, None, ECHO)])
def test_an_error_code_is_named_by_the_contract_that_raised_it(world, code, name, raiser):
    response = call(world[2], "risky", [code])
    assert failure(response) == (400, "simulation_failed")
    assert (
        response.json()["error"]
        == f"simulation failed: {f'{name}: ' * bool(name)}HostError: Error(Contract, #{min(code, 4)})"
    )
    assert response.json()["contract_error"] == {"contract_id": raiser, "code": min(code, 4), "name": name}


def test_published_replies_and_a_server_that_is_down(world, real_data, monkeypatch):
    _, rpc, api = world
    replies = [
        json.loads((real_data / f"rpc/simulateTransaction.{name}SimulationResult.json").read_text())
        for name in ("Successful", "Failed")
    ]
    replies.append(json.loads((real_data / "rpc/jsonrpc/simulateTransaction.failed.json").read_text())["result"])
    call(api, "count")
    monkeypatch.setattr(rpc, "answer", lambda method, params: replies.pop(0))
    found = call(api, "count", route="simulate").json()
    assert (found["result"], found["min_resource_fee"], found["events"]) == (12, "90353", [])
    for cause in ("InternalError", "MissingValue"):
        assert call(api, "count", route="simulate").json()["error"].endswith(f"Error(WasmVm, {cause})")
    rpc.fail_next("hang_up", times=2)
    assert failure(down := call(api, "count", route="simulate")) == (502, "bad_gateway")
    assert rpc.url not in down.text


def test_a_simulation_goes_through_the_plugins_and_stores_nothing(world):
    site, _, api = world
    before = site.dump()
    found = call(api, "transfer", {"from": A, "to": B, "amount": "5"}, "simulate").json()
    assert (found["result"], found["result_type"], found["failed_tables"]) == (None, "void", [])
    assert [(e["contract_id"], e["event"], e["enriched"] and e["enriched"]["event"]) for e in found["events"]] == [
        (ECHO, "transfer", "Moved"),
        (USDC, "transfer", None),
        (INNER, "POOL", None),
    ]
    assert [tuple(change.values())[1:] for change in found["state_changes"]] == [
        ("created", "persistent", ["Balance", B], "5"),
        ("removed", "persistent", ["Balance", A], None),
        ("updated", "instance", None, {"Paid": True}),
    ]
    tables = found["tables"]
    assert [(row["amount"], row["asset"]) for row in tables["transfers"]] == [("5", None), ("3", USDC_ASSET)]
    assert [(row["protocol"], row["sell_amount"]) for row in tables["swaps"]] == [("comet", "5")]
    assert ({row["holder"]: row["amount"] for row in tables["balances"]}, tables["nft_events"]) == (
        {A: None, B: "5"},
        [],
    )
    assert site.dump() == before


def compiled(folder):
    if not shutil.which("tsc") or not shutil.which("node"):
        pytest.skip("there is no tsc or node on PATH")
    options = ["--strict", "--skipLibCheck", "--target", "es2020", "--module", "commonjs", "--lib", "es2020,dom"]
    result = subprocess.run(
        ["tsc", *options, *sorted(p.name for p in folder.glob("*.ts"))], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[:3000]


def test_the_client_of_every_real_spec_compiles(real_data, tmp_path):
    for path in real_data.glob("specs/*.spec.xdr"):
        (tmp_path / f"{path.stem}.ts").write_text(client_source(ECHO, read_code(wasm(path.read_bytes())).interface))
    assert len(list(tmp_path.iterdir())) == 27
    compiled(tmp_path)


def test_the_client_round_trips_under_node(world, tmp_path):
    site, _, api = world
    response = api.get(f"/contracts/{ECHO}/sdk")
    assert response.headers["content-disposition"] == f'inline; filename="{ECHO}.ts"'
    assert api.get(f"/contracts/{ECHO}/sdk?lang=typescript&version=1").text == response.text
    assert failure(api.get(f"/contracts/{ECHO}/sdk?lang=rust")) == (400, "bad_request")
    (tmp_path / "echo.ts").write_text(response.text)
    (tmp_path / "hostile.ts").write_text(client_source(ECHO, read_code(wasm(*hostile_entries())).interface))
    trips = "".join(
        f"found.push(await client.{name}({{value: await client.{name}({{value: {json.dumps(value)}}})}}));\n"
        for name, (_, value) in ECHOED.items()
    )
    (tmp_path / "main.ts").write_text(
        f"""import {{ CallError, ContractClient }} from "./echo";
        import * as hostile from "./hostile";
        const options = {{ baseUrl: "{api.base_url}/", apiKey: "{site.new_key()}" }};
        async function main() {{
          const client = await new ContractClient(options), found: unknown[] = [];
          {trips}
          // @ts-expect-error
          const wrong = () => client.tier({{ value: "Middle" }});
          const failed = (error: CallError) => [error instanceof CallError, error.status, error.message];
          found.push(await client.then_(), await client.risky({{ code: 4 }}, {{ sourceAccount: "{A}" }}).catch(failed));
          found.push(await new ContractClient({{ ...options, apiKey: "wrong" }}).count().catch((e) => e.status));
          found.push(typeof new hostile.ContractClient(options)['a"b']);
          console.log(JSON.stringify(found));
        }}
        main();"""
    )
    compiled(tmp_path)
    assert json.loads(subprocess.check_output(["node", "main.js"], cwd=tmp_path)) == [
        *(value for _, value in ECHOED.values()),
        1,
        [True, 400, "simulation failed: Closed: HostError: Error(Contract, #4)"],
        401,
        "function",
    ]
