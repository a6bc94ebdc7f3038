"""Defines the one way to publish, which is to commit a change that readers of the database must notice.

One advisory lock, the publish lock, lets one transaction publish at a time. It protects the bookkeeping that spans
segments and tables: coverage, the wanted and skipped ledgers, ledger headers, table declarations, rewinds, the queue
of unmerged ledgers, totals and contracts' interfaces. Whoever holds it may read those and write what follows from
them. It also makes the ids of rewinds rise in the order of their commits. Readers never take it.

Publishing raises the revision, a counter that tells API workers to discard their caches, and notifies
`CHANGES_CHANNEL`, which wakes streams and webhooks. Both take effect only if the transaction commits.

To avoid deadlocks, take locks in this order, leaving out those that are not needed:

1. `Lock.SCHEMA` to change a table's shape, `Lock.SEGMENT` to write to a segment, or `Lock.MERGE` to merge a latest
   table's queue. A rollup's recount takes `Lock.MERGE` and then `Lock.SEGMENT`.
2. `Lock.LATEST_ROWS`, to write to a latest table or a rollup.
3. The publish lock.

Every writer waits for the publish lock, so do slow work before taking it. Once it is taken, wait for a lock on a table
only with a short `lock_timeout`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from psycopg.pq import TransactionStatus

from lumen_etl.store.coverage.progress import CHANGES_CHANNEL
from lumen_etl.store.postgres.database import Connection, Lock, lock_for_transaction


@dataclass
class Publication:
    """Lets a `publishing` block say that it changed nothing that readers see."""

    has_changes: bool = True
    """If the block sets this to False, the revision stays as it is and nobody is notified."""


@contextmanager
def publishing(connection: Connection) -> Iterator[Publication]:
    """Takes the publish lock, runs the block, and then raises the revision and notifies listeners.

    The block joins the connection's open transaction, and the lock is then held until that transaction ends. If none
    is open, the block is a transaction of its own.
    """
    is_idle = connection.info.transaction_status == TransactionStatus.IDLE
    with connection.transaction() if is_idle else nullcontext():
        lock_for_transaction(connection, Lock.PUBLISH)
        publication = Publication()
        yield publication
        if publication.has_changes:
            connection.execute(f"update lumen.progress set revision = revision + 1; notify {CHANGES_CHANNEL}")
