"""The log of changes to rows that a reader may have passed. Its newest id is the feed's generation."""

from collections.abc import Collection
from typing import NamedTuple

from lumen_etl.ranges import FIRST_LEDGER, LAST_LEDGER
from lumen_etl.store.database import Connection, scalar


class Rewind(NamedTuple):
    table: str
    first: int = FIRST_LEDGER
    last: int = LAST_LEDGER
    contracts: list[str] | None = None
    """Those whose rows differ, if that is known."""

    @property
    def is_reset(self) -> bool:
        return (self.first, self.last) == (FIRST_LEDGER, LAST_LEDGER)


def record(connection: Connection, rewind: Rewind) -> None:
    """Call it under the publish lock, so that ids rise in the order of commits."""
    connection.execute(
        "insert into lumen.rewinds (table_name, ledger, last_ledger, contract_ids) values (%s, %s, %s, %s)", rewind
    )


def generation(connection: Connection) -> int:
    return int(scalar(connection, "select coalesce(max(id), 0) from lumen.rewinds"))


def between(connection: Connection, after: int, through: int, tables: Collection[str]) -> list[Rewind]:
    query = """select table_name, ledger, last_ledger, contract_ids from lumen.rewinds
               where id > %s and id <= %s and table_name = any(%s)"""
    return [Rewind(*row) for row in connection.execute(query, [after, through, list(tables)])]
