"""Finds out which code each contract runs, and that code's interface (its contract spec), from ledgers and RPC."""
