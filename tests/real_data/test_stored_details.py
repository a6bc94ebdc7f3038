"""The detail tables of recorded mainnet ledgers, once they are stored."""

import pytest

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.pipeline.verify.balances import unbalanced_ledgers
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import connect
from lumen_etl.testing import write_lake
from tests.pipeline.test_detail_tables import damage
from tests.real_data.test_real_data import FIRST, LAST, MAINNET, recorded_sample

USDC = MAINNET.asset_contract("USDC:GA5ZSEJYB37JRC5AVCIA5MOP4RHTM335X2KGX3IHOJAPP5RE34K4KZVN")


@pytest.fixture(scope="module")
def sample_lake(real_data, tmp_path_factory):
    return write_lake(recorded_sample(real_data), tmp_path_factory.mktemp("sample"))


def unbalanced(site, *contracts):
    with connect(site.url) as connection:
        return unbalanced_ledgers(connection, Scope(Span(FIRST, LAST), frozenset(contracts)))


def test_the_totals_are_those_of_the_sdks_parse_and_verify_passes(site, sample_lake):
    site.load(sample_lake, FIRST, LAST, contracts=[USDC])
    assert damage(site, sample_lake) == {}
    site.load(sample_lake, FIRST, LAST)
    assert site.query(
        "select count(*), count(*) filter (where not successful) as failed, sum(fee_charged) from transactions"
    ) == [{"count": 3743, "failed": 1934, "sum": 10_297_674}]
    assert site.query(
        "select count(*), count(*) filter (where not successful) as failed from calls where depth = 0"
    ) == [{"count": 307, "failed": 176}]
    counts = [site.value(f"select count(*) from {name}") for name in ("trades", "ledgers")]
    assert counts == [962, 14]
    ends = """select (array_agg(previous_amount order by ledger))[1] as before,
                     (array_agg(amount order by ledger desc))[1] as after
              from lumen_rows.account_changes group by contract_id, holder"""
    assert site.value(f"select count(*) from ({ends}) as ends where before is distinct from after") == 3401
    assert damage(site, sample_lake) == {}


@pytest.mark.parametrize("contracts", [[], [USDC]])
def test_events_sum_to_balance_changes_until_a_row_is_damaged(site, sample_lake, contracts):
    site.install()
    site.load(sample_lake, FIRST, LAST, contracts=contracts)
    assert not unbalanced(site, *contracts)
    site.query(
        """update lumen_rows.account_changes set amount = amount + 1 where (ledger, position) in
           (select ledger, min(position) from lumen_rows.account_changes where contract_id = %s and ledger > %s
            group by 1)""",
        USDC,
        FIRST + 1,
    )
    site.query(
        "delete from lumen_rows.events where ledger = %s and event_name = 'transfer' and position %% 2 = 0", FIRST
    )
    assert unbalanced(site, *contracts) == Ranges([(FIRST, FIRST), (FIRST + 2, LAST)])
