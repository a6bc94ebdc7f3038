"""Builds the table of who signed for a call that somebody else sent, which the `transfers` plugin registers."""

import polars as pl

from lumen_etl.plugin import Address, table


@table(
    fingerprint="21372e41",
    columns=[Address("signer", "Who authorized the call."), Address("caller", "Who sent it, such as a relayer.")],
    key="signer",
    indexes=["signer"],
)
def call_signers(calls: pl.DataFrame) -> pl.DataFrame:
    """One row for each address that authorized a call and was not its caller."""
    signer = pl.col("signers").str.json_decode(pl.List(pl.String))
    signed = calls.drop_nulls("signers").select("call_id", "caller", signer=signer).explode("signer")
    return signed.filter(pl.col("signer") != pl.col("caller"))
