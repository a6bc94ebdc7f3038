"""Stellar's basic values: addresses, networks, ledger headers, ranges of ledgers and positions within a ledger."""
