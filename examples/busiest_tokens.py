"""Prints the tokens with the most transfers in a range of ledgers. It needs no database.

python examples/busiest_tokens.py EXTRACT_OR_LAKE FIRST LAST
"""

import sys

import polars as pl

import lumen_etl

source, first, last = sys.argv[1:]
# Each batch is summed as it comes, so the range can be far larger than memory.
totals = pl.concat(
    batch["transfers"].group_by("contract_id").agg(transfers=pl.len())
    for batch in lumen_etl.read(source, first, last, tables=["transfers"])
)
busiest = totals.group_by("contract_id").sum().sort("transfers", descending=True).head(10)
for token, transfers in busiest.iter_rows():
    print(f"{token} {transfers:>12,}")
