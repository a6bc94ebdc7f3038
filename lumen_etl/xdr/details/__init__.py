"""Reads a ledger's *details*: its transactions, calls, trades, account balances and lifetimes.

The kernels here work from the marks that the walker left, which `lumen_etl.xdr.marks` lists. `scanner` runs them in
order, and `frames` turns their rows into Polars frames.
"""
