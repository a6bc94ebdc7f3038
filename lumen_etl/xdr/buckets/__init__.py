"""Scans the XDR files of a history archive: its buckets of ledger entries, and its ledger headers.

Both kinds of file are a sequence of *records*, each an XDR value after its 32-bit size, whose top bit is set.
"""
