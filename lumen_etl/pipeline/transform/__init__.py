"""Runs plugins on a batch of ledgers to make their rows."""
