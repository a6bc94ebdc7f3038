"""Defines Polars expressions for the transaction and the operation of a row, from its `ledger` and `position`.

A position packs the transaction, the operation and the row's index. A slot is a position without that index.
"""

import polars as pl

from lumen_etl.chain.positions import INDEX_BITS, LAST_OPERATION, LAST_TRANSACTION, OPERATION_BITS

_SLOT = pl.col("position") // (1 << INDEX_BITS)
TX_INDEX = _SLOT // (1 << OPERATION_BITS)
OP_INDEX = _SLOT % (1 << OPERATION_BITS)
# The id is null for a row that belongs to no operation: a fee, a refund, an upgrade or an eviction.
OPERATION_ID = pl.when(TX_INDEX.is_between(1, LAST_TRANSACTION - 1) & (OP_INDEX != LAST_OPERATION)).then(
    pl.col("ledger").cast(pl.Int64) * (1 << 32) + _SLOT
)
