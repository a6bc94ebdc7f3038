"""Keeps rollups, which are counts, sums and the like of an append table's rows, by key and by time bucket.

The append table is the rollup's *source*. A rollup is stored in up to three tables:

- Its *parts* have a row for each key, bucket, contract and segment (a PostgreSQL partition of the source). A *live*
  part counts stored rows. A *frozen* part counts rows that retention has dropped.
- Its *totals* have a row for each key and bucket. Readers see this table, and read it as they do a latest table.
- Its *coarse totals* have the same by hour and by day, if its buckets are shorter.

Every transaction leaves both kinds of totals equal to the merged parts. New rows are simply added to all three. Any
other change to the source queues its ledgers in `lumen.unmerged`, and the live parts of that segment are *recounted*.

`lumen.pruned` has, under the rollup's own name, the ledgers that its frozen parts count. If those are stored again, a
recount leaves them out. Under `NAME:unmeasured`, it has those that were frozen before a measure was added or changed.
"""
