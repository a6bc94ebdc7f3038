"""Reads the whole state of a network, as of one ledger, from a Stellar history archive.

A *history archive* is a folder of files that validators publish. Every 64th ledger is a *checkpoint*, for which it has
a *state file* that lists *buckets*. A bucket is a gzipped file of ledger entries, named by its hash. The buckets of the
*live list* hold every entry in use, and those of the *hot archive* hold the persistent entries that were evicted.
Within a list the newest bucket comes first, and a key's first record hides its later ones.
"""

from lumen_etl.sources.archive.batches import EntryBatch
from lumen_etl.sources.archive.checkpoints import Checkpoint, checkpoint_at_or_before
from lumen_etl.sources.archive.reader import PUBLIC_ARCHIVES, HistoryArchive

__all__ = ["PUBLIC_ARCHIVES", "Checkpoint", "EntryBatch", "HistoryArchive", "checkpoint_at_or_before"]
