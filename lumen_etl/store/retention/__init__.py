"""Drops old ledgers and returns their disk space."""
