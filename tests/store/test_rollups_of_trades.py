"""A contract filter keeps a trade for either of its tokens, and a rollup counts each trade once under retention."""

from stellar_sdk import Asset

from lumen_etl.plugin import Sum, rollup
from lumen_etl.store.retention.policy import Retention
from lumen_etl.testing import Chain, account, trade, transaction, write_lake

ISSUER, TAKER, MAKER = map(account, ("issuer", "taker", "maker"))
USD, EUR, GOLD = (f"{code}:{ISSUER}" for code in ("USD", "EUR", "GOLD"))
# Each pair's amount has a digit of its own, so the total shows how often each was counted.
AMOUNTS = {(USD, "native"): 1, ("native", USD): 100, (EUR, "native"): 10_000, (GOLD, EUR): 1_000_000}
sold = rollup("sold", of="trades", by="venue", measures=[Sum("total", "sell_amount")])


def test_a_wider_backfill_of_some_pruned_ledgers_adds_only_the_trades_that_were_left_out(site, tmp_path):
    chain = Chain()
    for _ in range(2, 30):
        chain.close(
            *(transaction(trade(TAKER, MAKER, one, amount, other, 5)) for (one, other), amount in AMOUNTS.items())
        )
    lake, usd = write_lake(chain, tmp_path), Asset("USD", ISSUER).contract_id(chain.network.passphrase)

    def total_after_pruning():
        before = site.value("select total from sold")
        with site.pipeline() as pipeline:
            Retention(5, 20, rollups=list(site.catalog.rollups.values())).enforce(pipeline.prepare_database(), 29)
        assert site.value("select min(ledger) from trades") >= 20
        assert site.value("select total from sold") == before
        return before

    site.install(sold)
    site.load(lake, 2, 29, contracts=[usd])
    assert total_after_pruning() == 28 * 101
    for _ in range(2):
        site.load(lake, 5, 7)
        assert total_after_pruning() == 28 * 101 + 3 * 1_010_000
