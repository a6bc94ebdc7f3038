"""Learns which code each contract runs, from ledgers and from RPC."""
