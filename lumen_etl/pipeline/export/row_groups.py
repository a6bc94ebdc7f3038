"""Divides the rows of one part of an extract into row groups, so that a rare contract's rows lie in few of them.

A filter for a contract keeps its rows, the other rows of their operations, and the transactions that touched it. So
each transaction has a *home*, the rarest contract that it touched, and its rows are sorted by that. A row outside a
transaction has its own contract as its home. Homes only save fetching: the index lists every group that a contract
needs, wherever it lies.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from lumen_etl.native.jit import Ints
from lumen_etl.sources.extract import layout
from lumen_etl.sources.extract.layout import CHANGES, EVENTS, LEDGERS, TOUCHED, TRANSACTIONS, WASM

# A row group has the rows of about this many homes, within the bounds below. Larger groups compress better, and make
# the footer shorter, which every reader fetches.
_HOMES_PER_GROUP = 4
MIN_GROUP_ROWS, _MAX_GROUP_ROWS = 2_048, 65_536
# These tables have few rows, and long ones, so their groups can have a quarter as many.
_WIDE_TABLES = CHANGES, "calls", layout.LIFETIME_CHANGES
# If two transactions share this number, a reader fetches the row groups of both.
_TRANSACTION = (pl.col("tx_hash").hash() ^ pl.col("ledger").cast(pl.UInt64)).alias("transaction")


@dataclass(frozen=True)
class RowGroups:
    """One table's rows in the order of their file."""

    rows: pl.DataFrame
    starts: list[int]
    """The first row of each row group."""
    by_contract: dict[str, list[int]]
    """The row groups that each contract needs, by its key in the index."""


class Arranger:
    """Arranges the tables of one part. `frames` has each one's rows in chain order."""

    def __init__(self, frames: Mapping[str, pl.DataFrame]) -> None:
        self._frames = frames
        touches = frames[TRANSACTIONS].select(_TRANSACTION, contract_id=TOUCHED).explode("contract_id").drop_nulls()
        owners = [frames[table]["contract_id"].unique() for table in frames.keys() - {WASM}]
        counts = pl.concat([touches["contract_id"], *owners]).value_counts()
        self._ranks = counts.sort("count", "contract_id").with_row_index("rank").drop("count")
        self._touches = touches.join(self._ranks, on="contract_id").drop("contract_id")
        self._homes = self._touches.group_by("transaction").agg(home=pl.col("rank").min())

    def arrange(self, table: str) -> RowGroups:
        rows = self._frames[table]
        if table in (LEDGERS, WASM) or rows.is_empty():
            return RowGroups(rows, [0], {layout.SHARED: [0]} if len(rows) else {})
        is_by_transaction = table in (EVENTS, CHANGES, TRANSACTIONS)
        places = rows.select("contract_id", _TRANSACTION)
        places = places.join(self._ranks, on="contract_id", how="left", maintain_order="left")
        if is_by_transaction or table == layout.TRADES:
            places = places.join(self._homes, on="transaction", how="left", maintain_order="left")
        else:
            places = places.with_columns(home="rank")
        min_rows = MIN_GROUP_ROWS // 4 if table in _WIDE_TABLES else MIN_GROUP_ROWS
        order, groups, starts = _group_by_home(places["home"].fill_null(places["rank"]).to_numpy(), min_rows)
        places = places.with_columns(group=groups)
        if is_by_transaction:
            touched = places.select("transaction", "group").unique().join(self._touches, on="transaction")
            # A row that is in no transaction, such as an eviction, is found by its own contract.
            ranked = pl.concat([touched.select("rank", "group"), places.select("rank", "group")]).unique()
            needs = ranked.join(self._ranks, on="rank")
        else:
            columns = layout.contract_columns(table)
            needs = pl.concat(places.select("group", contract_id=rows[name]) for name in columns).unique()
        if table != layout.LIFETIME_CHANGES:  # Only there does every reader need the rows without a contract.
            needs = needs.filter(pl.col("contract_id") != layout.SHARED)
        keys = needs.group_by(key=pl.col("contract_id").str.tail(layout.KEY_CHARS)).agg(pl.col("group").unique().sort())
        return RowGroups(rows[order], starts, dict(keys.sort("key").iter_rows()))


def _group_by_home(homes: Ints, min_rows: int) -> tuple[Ints, Ints, list[int]]:
    """Returns the order of the rows in the file, each row's group, and each group's first row in the file."""
    order = np.argsort(homes.astype(np.min_scalar_type(homes.max())), kind="stable")  # Narrow types sort by radix.
    shares = 1 / np.clip(_HOMES_PER_GROUP * np.bincount(homes), min_rows, _MAX_GROUP_ROWS)[homes[order]]
    filled = np.cumsum(shares)
    # A last group that would be less than full joins the one before.
    sorted_groups = np.minimum(filled, max(filled[-1] - 1, 0)).astype(np.int64)
    # The first busy home starts a group, so that readers of the rare ones before it do not fetch its rows.
    is_busy = np.bincount(homes)[homes[order]] >= min_rows
    if (first_busy := int(is_busy.argmax())) and sorted_groups[first_busy] == sorted_groups[first_busy - 1]:
        sorted_groups[first_busy:] += 1
    # The rarest homes go last, so that one request fetches their group together with the footer.
    sorted_groups = sorted_groups[-1] - sorted_groups
    regrouped = np.argsort(sorted_groups, kind="stable")
    order, sorted_groups = order[regrouped], sorted_groups[regrouped]
    groups = np.empty_like(sorted_groups)
    groups[order] = sorted_groups
    return order, groups, np.searchsorted(sorted_groups, np.arange(sorted_groups[-1] + 1)).tolist()
