"""Compares the XLM/USDC candles and pools' reserves of recorded mainnet ledgers with stellar-sdk's parse of them."""

from datetime import timedelta

import pytest
from stellar_sdk import Asset, scval

from lumen_etl.chain.positions import format_id
from lumen_etl.testing import Chain, event, write_lake
from lumen_plugins.protocols import aquarius, phoenix, soroswap
from tests.real_data.test_real_data import FIRST, LAST, MAINNET, recorded_sample
from tests.real_data.test_stored_details import USDC
from tests.support import details_oracle, oracle
from tests.support.candles import Fill, assert_same_candles, candles_of
from tests.support.harness import walk

XLM = Asset.native().contract_id(MAINNET.passphrase)
SOROSWAP_PAIR = "CAM7DY53G63XA4AJRS24Z6VFYAFSSF76C3RZ45BE5YU3FQS5255OOABP"  # Its token 0 is XLM, and its token 1 USDC.


def swaps_in(events):
    """Yields each swap's event id, protocol, pool and fill. Of Soroswap's pairs, it reads only the XLM/USDC one."""
    for place, each in enumerate(events):
        topics, data, origin = each["decoded_topics"], each["decoded_value"], each["contract_id"]
        if topics[:1] == ["trade"]:
            protocol, traded = "aquarius", (topics[1], topics[2], data[0], data[1])
        elif topics == ["SoroswapPair", "swap"] and origin == SOROSWAP_PAIR:
            sold_xlm = XLM, USDC, data["amount_0_in"], data["amount_1_out"]
            protocol = "soroswap"
            traded = sold_xlm if int(data["amount_0_in"]) else (USDC, XLM, data["amount_1_in"], data["amount_0_out"])
        elif topics == ["swap", "sender"]:
            fields = {field["decoded_topics"][1]: field["decoded_value"] for field in events[place : place + 6]}
            protocol = "phoenix"
            traded = [fields[name] for name in ("sell_token", "buy_token", "offer_amount", "return_amount")]
        else:
            continue
        yield each["event_id"], protocol, origin, Fill(each["ledger_closed_at"], *traded[:2], *map(int, traded[2:]))


@pytest.fixture(scope="module")
def market(new_site, real_data):
    """The site and its API, with the SDK's events, and its classic fills by id."""
    site, sample = new_site(), recorded_sample(real_data)
    lake = write_lake(sample, site.folder / "lake")
    site.load(lake, FIRST + 7, LAST)
    site.load(lake, FIRST, FIRST + 6)
    events, classic = [], {}
    for ledger in map(oracle.body, sample.metas):
        events += oracle.events(ledger)
        for row in details_oracle.details(ledger, MAINNET.passphrase)["trades"]:
            traded = (row[name] for name in Fill._fields[1:])
            classic[format_id(row["ledger"], row["position"])] = Fill(oracle.closed_at(ledger), *traded)
    with site.api() as api:
        yield site, api, events, classic


def assert_candles_of(api, fills_by_id):
    fills = [fills_by_id[row_id] for row_id in sorted(fills_by_id)]
    for resolution, length in (("1m", timedelta(minutes=1)), ("1d", timedelta(days=1))):
        for base, quote in ((XLM, USDC), (USDC, XLM)):
            served = api.get(f"/tokens/{base}/candles", params={"quote": quote, "resolution": resolution}).json()
            assert_same_candles(served["data"], candles_of(fills, base, quote, length))
    rows = [row | {"time": row["bucket"]} for row in walk(api, "/tables/candles", base_token=XLM, quote_token=USDC)]
    assert_same_candles(rows, expected := candles_of(fills, XLM, USDC, timedelta(minutes=1)))
    assert api.get(f"/tokens/{XLM}?quote={USDC}").json()["price"] == pytest.approx(float(expected[-1]["close"]))
    return sum(candle["trades"] for candle in expected)


def test_xlm_usdc_candles_equal_the_sdks(market):
    site, api, events, classic = market
    assert assert_candles_of(api, classic) == 117

    # The recorded ledgers announce no pool, so an older ledger is made up that announces them all.
    swaps, older, text = list(swaps_in(events)), Chain(FIRST - 1_000, network=MAINNET, genesis_time=0), scval.to_string
    announce = {
        "aquarius": lambda pool: event(aquarius.ROUTER, ["add_pool", []], [pool]),
        "soroswap": lambda pool: event(soroswap.FACTORY, [text("SoroswapFactory"), "new_pair"], {"pair": pool}),
        "phoenix": lambda pool: event(phoenix.FACTORY, [text("create"), text("liquidity_pool")], pool),
    }
    older.close(*(announce[protocol](pool) for _, protocol, pool, _ in swaps))
    site.load(write_lake(older, site.folder / "older"), older.first, older.first)
    assert assert_candles_of(api, classic | {row_id: fill for row_id, _, _, fill in swaps}) == 117 + 8


def test_reserves_equal_the_sdks(market):
    _, api, events, _ = market
    told = {}
    for each in events:
        if each["decoded_topics"] == ["update_reserves"]:
            told[each["contract_id"]] = each["decoded_value"]
        elif each["decoded_topics"] == ["SoroswapPair", "sync"]:
            told[each["contract_id"]] = [each["decoded_value"][f"new_reserve_{side}"] for side in (0, 1)]
    stored = {row["contract_id"]: row for row in walk(api, "/tables/pool_reserves")}
    assert {pool: [stored[pool]["amount_a"], stored[pool]["amount_b"]] for pool in told} == told
    for _, _, pool, fill in swaps_in(events):
        assert {stored[pool]["token_a"], stored[pool]["token_b"]} == {fill.sell_token, fill.buy_token}
    [of_phoenix] = (row for row in stored.values() if row["protocol"] == "phoenix")
    ratio = int(of_phoenix["amount_b"]) / int(of_phoenix["amount_a"])
    assert (of_phoenix["token_a"], ratio) == (XLM, pytest.approx(0.232, rel=0.01))
