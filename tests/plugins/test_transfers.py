import random

import pytest
from stellar_sdk import Asset, StrKey
from stellar_sdk import scval as sdk

from lumen_etl.chain.networks import SIMULATED_PASSPHRASE, Network
from lumen_etl.testing import Chain, account, contract, event, write_lake
from tests.support import oracle

A, B, ADMIN, TOKEN = account("a"), contract("b"), account("admin"), contract("token")
POOL = StrKey.encode_liquidity_pool(bytes(32))
ASSET = f"EURO12:{ADMIN}"
SAC, NAMED = Asset("EURO12", ADMIN).contract_id(SIMULATED_PASSPHRASE), sdk.to_string(ASSET)

# The emitter, topics and value, and the row: kind, from, to, amount, muxed id, asset.
SHAPES = {
    "asset transfer": (SAC, ["transfer", A, B, NAMED], 5, ("transfer", A, B, 5, None, ASSET)),
    "to a classic pool": (SAC, ["transfer", A, POOL, NAMED], 0, ("transfer", A, POOL, 0, None, ASSET)),
    "id memo": (
        SAC,
        ["transfer", A, A, NAMED],
        {"amount": 5, "to_muxed_id": sdk.to_uint64(7)},
        ("transfer", A, A, 5, "7", ASSET),
    ),
    "memo with NUL": (
        SAC,
        ["mint", A, NAMED],
        {"amount": 5, "to_muxed_id": sdk.to_string(b"a\0")},
        ("mint", None, A, 5, "0x6100", ASSET),
    ),
    "old asset mint": (SAC, ["mint", ADMIN, A, NAMED], 5, ("mint", None, A, 5, None, ASSET)),
    "asset burn": (SAC, ["burn", A, NAMED], 5, ("burn", A, None, 5, None, ASSET)),
    "old clawback": (SAC, ["clawback", ADMIN, A, NAMED], 5, ("clawback", A, None, 5, None, ASSET)),
    "clawback": (SAC, ["clawback", A, NAMED], 5, ("clawback", A, None, 5, None, ASSET)),
    "imitated asset": (TOKEN, ["transfer", A, B, NAMED], 5, ("transfer", A, B, 5, None, None)),
    "unparsable asset": (TOKEN, ["burn", A, sdk.to_string(b"\xff")], 5, ("burn", A, None, 5, None, None)),
    "largest amount": (TOKEN, ["transfer", A, B], 2**127 - 1, ("transfer", A, B, 2**127 - 1, None, None)),
    "smallest amount": (TOKEN, ["mint", A], -(2**127), ("mint", None, A, -(2**127), None, None)),
    "old token mint": (TOKEN, ["mint", ADMIN, A], 5, ("mint", None, A, 5, None, None)),
    "amount map": (TOKEN, ["burn", A], {"amount": 5}, ("burn", A, None, 5, None, None)),
    "void muxed id": (TOKEN, ["transfer", A, B], {"amount": 5, "to_muxed_id": None}, ("transfer", A, B, 5, None, None)),
    "fee": (SAC, ["fee", A], 5, None),
    "approve": (SAC, ["approve", A, B, NAMED], [5, sdk.to_uint32(9)], None),
    "NFT number": (TOKEN, ["transfer", A, B], sdk.to_uint32(5), None),
    "NFT map": (TOKEN, ["mint", A], {"token_id": sdk.to_uint32(5)}, None),
    "both amount and id": (TOKEN, ["mint", A], {"amount": 5, "token_id": sdk.to_uint32(5)}, None),
    "pool mint": (TOKEN, ["mint"], {"amount": 5}, None),
    "String name": (TOKEN, [sdk.to_string("transfer"), A, B], 5, None),
    "String party": (TOKEN, ["transfer", sdk.to_string(A), B], 5, None),
    "one party": (TOKEN, ["transfer", A], 5, None),
    "three parties": (TOKEN, ["transfer", A, B, ADMIN], 5, None),
    "burn with two": (TOKEN, ["burn", A, B], 5, None),
    "mint with a number": (TOKEN, ["mint", A, 3], 5, None),
    "u128 amount": (TOKEN, ["transfer", A, B], sdk.to_uint128(5), None),
}


@pytest.fixture(scope="module")
def rows(new_site):
    site, chain = new_site(), Chain()
    names = {chain.close(event(*shape[:3])): name for name, shape in SHAPES.items()}
    site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest)
    columns = "kind", "from_addr", "to_addr", "amount", "to_muxed_id", "asset"
    return {names[row["ledger"]]: tuple(row[column] for column in columns) for row in site.rows("transfers")}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(rows, name):
    assert rows.get(name) == SHAPES[name][3]


@pytest.mark.parametrize(
    "asset", [Asset.native(), Asset("A", ADMIN), Asset("usdc", ADMIN), Asset("ABCDEFGHIJKL", ADMIN)]
)
def test_asset_contracts_are_those_of_the_sdk(asset):
    network, name = Network.named("testnet"), f"{asset.code}:{asset.issuer}" if asset.issuer else "native"
    assert network.asset_contract(name) == asset.contract_id(network.passphrase)


def test_no_content_stops_ingestion(site, tmp_path):
    deep = []
    for _ in range(120):
        deep = [deep]
    noise = sdk.to_string(random.Random(0).randbytes(30_000).hex())
    chain = Chain()
    for awkward in (
        noise,
        sdk.to_string(b"\0"),
        sdk.to_string(b"\xed\xa0\x80"),
        sdk.to_string("'); --\\."),
        deep,
        {(1,): 2},
    ):
        chain.close(
            event(TOKEN, [awkward] * 6, awkward),
            event(TOKEN, ["mint", A, awkward], {"amount": 1, "to_muxed_id": awkward}),
        )
    assert not site.load(write_lake(chain, tmp_path), 2, chain.latest).problems
    assert site.rows("events") == oracle.of_chain(chain)
    assert len(site.rows("transfers")) == 4
