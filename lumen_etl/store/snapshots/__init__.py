"""Stores snapshots, which fill latest tables with the chain's whole state at one ledger, the *checkpoint*.

A *seed* is a latest table's row that came from a snapshot, and so has no row of an append table behind it. Rows that
did come from an append table are *history*. History up to the checkpoint counts only if the ledgers are stored without
a break from the row to the checkpoint. Otherwise it is *superseded*: a missing ledger may have changed or deleted the
key, and the snapshot knows better. A row of history that counts *displaces* its key's seed.
"""
