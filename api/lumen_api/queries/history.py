"""Values in storage as of a ledger, claimed only as far as coverage vouches for them."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from lumen_api.http.errors import NotIndexedError
from lumen_api.http.replies import Row
from lumen_api.queries.completeness import first_possible_ledger
from lumen_api.queries.layouts import layout_of
from lumen_api.reader import Reader
from lumen_etl.store.read.key_paging import KeyPager, SortOrder
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.schema.tables import TableSpec


class History:
    """Of one kind of value: a latest table, and the append table that it is kept from."""

    def __init__(self, reader: Reader, latest: TableSpec) -> None:
        assert latest.latest_of
        self._reader = reader
        self.latest, self.changes = latest, reader.table(latest.latest_of)
        self.layout = layout_of(reader, latest, "created_at")

    def newest(self, contract: str, identity: Mapping[str, Any]) -> list[Row]:
        """Of what the ledgers hold, newest first."""
        selection = _identified(Selection(self.latest, contract), identity)
        pager = KeyPager(self._reader.connection, selection, SortOrder(), with_instances=False)
        rows = self.layout.rows(pager.page(self.layout.sql, limit=10, may_stop_early=False).rows)
        return sorted(rows, key=itemgetter(self.latest.id_column), reverse=True)

    def versions(self, newest: Row, identity: Mapping[str, Any], limit: int, ledger: int | None) -> list[Row]:
        """The value at the end of each ledger that changed it, newest first. Retention keeps only `newest`."""
        rows = [newest] if ledger is None or newest["ledger"] <= ledger else []
        below = newest["ledger"] if ledger is None else min(newest["ledger"], ledger + 1)
        while len(rows) < limit:
            selection = Selection(self.changes, newest["contract_id"])
            selection.narrow(None, below - 1)
            wanted = limit - len(rows)
            page = self._reader.pager.page(
                _identified(selection, identity), self.layout.sql, limit=wanted, may_stop_early=False
            )
            found = self.layout.rows(page.rows)
            for row in found:
                if row["ledger"] < below:
                    rows.append(row)
                    below = row["ledger"]
            if len(found) < wanted:
                break
        return rows

    def known_until(self, contract: str, ledger: int) -> int:
        """The end of the unbroken coverage after a ledger at which a value is known."""
        island = self._reader.watched(self.latest, contract).span_of(ledger + 1)
        return island.last if island else ledger

    def is_whole(self, contract: str, ledger: int) -> bool:
        """Whether every change of the contract up to that ledger is held, so that no row means no value."""
        born = first_possible_ledger(self._reader, self.latest, contract)
        island = self._reader.covered(self.latest, contract).span_of(born)
        return ledger < born or (island is not None and island.last >= ledger)


def _identified(selection: Selection, identity: Mapping[str, Any]) -> Selection:
    for column, value in identity.items():
        selection.require_equal(column, value)
    return selection


def not_indexed(ledger: int, known_until: int | None = None) -> NotIndexedError:
    missing = (
        f"ledgers {known_until + 1} to {ledger} are not all indexed" if known_until else "no earlier change is indexed"
    )
    return NotIndexedError(f"the value at ledger {ledger} is not known: {missing} with state; backfill them")


def vanished(row: Row) -> Row:
    """An expired persistent entry can be restored. A temporary one is gone."""
    if row["change_type"] not in ("removed", "evicted"):
        return {}
    is_archived = row["change_type"] == "evicted" and row.get("durability") != "temporary"
    return {"archived": True} if is_archived else {"deleted": True}
