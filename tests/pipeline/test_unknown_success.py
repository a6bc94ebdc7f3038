"""`getEvents` does not say whether a fee's transaction succeeded. That is not damage, and erases nothing."""

import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.testing import Chain, DevRpc, account, contract, event, transaction, transfer, write_lake
from tests.pipeline.test_verify import findings
from tests.support import feeds

TOKEN, PAYER, PAYEE = contract("token"), account("payer"), account("payee")
LAST = 9


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A lake, a server, and an older server that tells. In each ledger, one transaction succeeds and one fails."""
    chain, fee = Chain(), event(TOKEN, ["fee", PAYER], 100)
    while chain.latest < LAST:
        chain.close(transaction(transfer(TOKEN, PAYER, PAYEE, 1), fee=fee), transaction(fee=fee, failed=True))
    with DevRpc(chain) as rpc, DevRpc(chain, version=23) as older:
        yield write_lake(chain, tmp_path_factory.mktemp("lake")), rpc.url, older.url


def fee_flags(site):
    return [row["in_successful_call"] for row in site.rows("events") if row["event_name"] == "fee"]


def test_an_unknown_flag_is_not_damage_and_hides_none(site, sources):
    lake, rpc_url, _ = sources
    feeds.lean(site).load(None, 2, LAST, contracts=[TOKEN], rpc_url=rpc_url)
    assert fee_flags(site) == [None, None] * 8
    assert findings(site) == findings(site, lake) == findings(site, rpc_url=rpc_url) == {}
    site.query("update lumen_rows.events set in_successful_call = null where ledger = 4")
    site.query("delete from lumen_rows.events where ledger = 6 and event_name = 'fee'")
    assert findings(site, lake, repair=True) == {"events": Ranges.of([4, 6])}
    assert findings(site, lake) == {}


def test_reading_events_again_keeps_the_flags_that_are_known(site, sources):
    lake, rpc_url, older_url = sources
    feeds.lean(site).load(None, 2, 5, contracts=[TOKEN], rpc_url=older_url)
    assert findings(site, rpc_url=rpc_url) == {}
    report = site.load(None, 2, LAST, contracts=[TOKEN], force=True, rpc_url=rpc_url)
    assert report.tables["events"].comparison == "partly new, the rest the same"
    assert fee_flags(site) == [True, False] * 4 + [None, None] * 4
    assert not site.query("select * from lumen.rewinds")
    assert findings(site, lake) == {}
