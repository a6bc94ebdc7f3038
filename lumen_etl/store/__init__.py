"""Keeps everything that Lumen ETL stores in PostgreSQL: the tables, their rows, and which ledgers they hold.

An *append table* has rows for events or storage changes, and is partitioned by ledger into *segments*. A *latest table*
has the newest row of an append table for each key. A *raw table* is an append table that is filled straight from the
ledgers, and not by a plugin. *Coverage* is the record of which ledgers a table holds. The *publish lock* is held by
whoever changes coverage or a table spec, so that those changes commit one at a time.
"""
