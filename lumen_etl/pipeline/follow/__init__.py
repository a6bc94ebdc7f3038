"""Holds the follower, which stores each new ledger of a live network, and the maintenance that runs beside it."""
