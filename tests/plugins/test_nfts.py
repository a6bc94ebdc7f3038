import pytest
from stellar_sdk import scval as sdk

from lumen_etl.testing import Chain, account, contract, event, rows_of, transaction, write_lake
from lumen_etl.testing.economy import USDC, USDC_ASSET
from tests.support.harness import failure, walk

ART, A, B, U32 = contract("art"), account("a"), account("b"), sdk.to_uint32
PRE_STANDARD = "CDA5FGE4LZP4S45LP6AJLWMLKWHVWMKFSIKVYEBSIYOB25NWLKCLL7RY"


def consecutive(first, last, emitter=ART):
    return event(emitter, ["consecutive_mint", A], [U32(first), U32(last)])


@pytest.mark.parametrize(
    ("emitted", "nfts", "is_transfer"),
    [
        (event(PRE_STANDARD, ["Transfer"], [A, B, 1]), [("transfer", A, B, "1", False)], False),
        (event(ART, ["Transfer"], [A, B, 1]), [], False),
        (event(ART, ["mint", A], U32(1)), [("mint", None, A, "1", True)], False),
        (event(ART, ["mint", A], {"token_id": U32(1)}), [("mint", None, A, "1", False)], False),
        (event(ART, ["transfer", A, B], sdk.to_uint64(2**64 - 1)), [("transfer", A, B, str(2**64 - 1), True)], False),
        (
            event(ART, ["transfer", A, B], {"token_id": sdk.to_uint256(2**255)}),
            [("transfer", A, B, str(2**255), False)],
            False,
        ),
        (event(ART, ["burn", A], {"token_id": ["set", U32(2)]}), [("burn", A, None, '["set",2]', False)], False),
        (
            event(ART, ["consecutive_mint", A], {"from_token_id": U32(4), "to_token_id": U32(5)}),
            [("mint", None, A, n, False) for n in "45"],
            False,
        ),
        (consecutive(5, 4), [], False),
        (event(PRE_STANDARD, ["Mint"], [A, 7]), [("mint", None, A, "7", False)], False),
        (event(ART, ["Mint"], [A, 7]), [], False),
        (event(ART, ["transfer", A, B], 1), [], True),
        (event(ART, ["transfer", A, B], {"amount": 1}), [], True),
        (event(USDC, ["mint", A, USDC_ASSET], 1), [], True),
        (event(ART, ["transfer", A, B], {"amount": 1, "token_id": U32(1)}), [], False),
        (event(ART, ["transfer", A, B], sdk.to_uint128(1)), [], False),
        (event(ART, ["mint"], {"token_id": U32(1)}), [], False),
        (event(ART, ["mint", A], {"token_id": None}), [], False),
        (event(ART, ["mint", A], {"token_id": b"x" * 3000}), [], False),
        (event(ART, [sdk.to_string("mint"), A], U32(1)), [], False),
    ],
)
def test_an_event_is_an_nft_or_a_transfer_and_never_both(emitted, nfts, is_transfer):
    columns = "event_kind", "from_addr", "to_addr", "token_id", "is_guess"
    assert [tuple(row[name] for name in columns) for row in rows_of("nft_events", emitted)] == nfts
    assert len(rows_of("transfers", emitted)) == is_transfer


def test_an_emitter_cannot_multiply_the_cap():
    assert len(rows_of("nft_events", consecutive(1, 256))) == 256
    many = transaction(*(consecutive(0, 199, contract(str(number))) for number in range(50)), consecutive(0, 2**32 - 1))
    assert [row["token_id"] for row in rows_of("nft_events", many)] == ["0-199"] * 50 + ["0-4294967295"]


def test_owners_and_paging_among_the_rows_of_one_event(site):
    chain = Chain(18)
    chain.close(consecutive(4, 149), consecutive(1000, 31_999))
    chain.close(event(ART, ["transfer", A, B], U32(1000)), event(ART, ["transfer", A, B], U32(5)))
    chain.close(event(ART, ["burn", B], U32(5)))
    lake = write_lake(chain, site.folder / "lake")
    site.load(lake, 20, 20)
    site.load(lake, 18, 19)
    with site.api() as api:
        rows = walk(api, f"/contracts/{ART}/nfts")
        assert sorted(row["token_id"] for row in rows[4:]) == sorted(map(str, range(4, 150)))
        assert rows == walk(api, f"/contracts/{ART}/nfts", limit=1000) == walk(api, f"/contracts/{ART}/nfts", limit=50)
        assert [row["event_kind"] for row in walk(api, f"/contracts/{ART}/nfts", token_id="5")] == [
            "burn",
            "transfer",
            "mint",
        ]
        assert len(walk(api, f"/contracts/{ART}/nfts", kind="transfer", to=B, **{"from": A})) == 2
        assert failure(api.get(f"/contracts/{ART}/nfts?kind=sale")) == (400, "bad_request")
        assert len(walk(api, "/tables/nft_owners", to_addr=A, limit=40)) == 146
        owners = {
            n: api.get(f"/contracts/{ART}/nfts/{n}/owner").json().get("owner", "absent")
            for n in (4, 5, 1000, 1001, 32_000)
        }
        assert owners == {4: A, 5: None, 1000: B, 1001: A, 32_000: "absent"}

        query = "query($after: String) { nftEvents(first: 60, after: $after) { edges { cursor node { tokenId } } } }"
        edges = api.post("/graphql", json={"query": query}).json()["data"]["nftEvents"]["edges"]
        for index in (2, 3, 10, 59):
            following = api.post(
                "/graphql", json={"query": query, "variables": {"after": edges[index]["cursor"]}}
            ).json()
            assert following["data"]["nftEvents"]["edges"][0]["node"]["tokenId"] == rows[index + 1]["token_id"]
