"""Stores contracts' interfaces, and which code each contract ran at each ledger."""
