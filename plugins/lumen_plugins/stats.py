"""Keeps daily totals of each token's transfers and of each function's calls, which the `transfers` plugin registers."""

import polars as pl

from lumen_etl.plugin import Amount, Count, Sum, rollup

token_stats = rollup(
    "token_stats",
    of="transfers",
    by="contract_id",
    every="day",
    measures=[
        Count("transfers", "The number of transfers, without mints and burns.", where={"kind": "transfer"}),
        Sum("volume", "amount", "The sum of those, in the token's smallest unit.", where={"kind": "transfer"}),
        Sum("minted", "amount", "Likewise, of mints.", where={"kind": "mint"}),
        Sum("burned", "amount", "Likewise, of burns and clawbacks.", where={"kind": ["burn", "clawback"]}),
    ],
    indexes=["bucket"],
    description="One row for each token and day in which it moved.",
)


def _with_fees(calls: pl.DataFrame, transactions: pl.DataFrame) -> pl.DataFrame:
    """Gives each transaction's own call the transaction's fee. The calls that it makes in turn get none."""
    joined = calls.join(transactions[["ledger", "tx_hash", "fee_charged"]], on=["ledger", "tx_hash"], how="left")
    return joined.with_columns(fee=pl.when(pl.col("depth") == 0).then("fee_charged"))


call_stats = rollup(
    "call_stats",
    of="calls",
    by=["contract_id", "function"],
    every="day",
    prepare=_with_fees,
    reads=["depth", "fee_charged"],
    adds=[Amount("fee")],
    measures=[
        Count("calls", "The number of calls, including those from other contracts where diagnostics show them."),
        Count("failures", "The number of those that failed or were rolled back.", where={"successful": False}),
        Sum("fees", "fee", "The fees of the transactions that called the function directly, in stroops."),
    ],
    indexes=["bucket"],
    description="One row for each function of a contract and day in which it was called.",
)
