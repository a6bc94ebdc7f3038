"""Defines the feed's cursors and row ids. The *feed* is the rows of one or more tables in chain order.

A *rewind* is a numbered record that rows of some ledgers have changed. A cursor carries the number of the newest one
that its reader has seen, so that the server can tell the reader about later ones.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from lumen_etl.chain.positions import LAST_POSITION
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER

ANY_DATABASE = "0"
_TEXT = re.compile("c1" + "-([0-9a-f]{1,16})" * 6)


class Cursor(NamedTuple):
    """A reader's place in the feed. Programs treat its text as opaque."""

    ledger: int
    position: int = 0
    """The position in the ledger of the event or storage change that the reader has reached."""
    served: int = 0
    """How many of the rows at that position the reader has had already."""
    origin: int = FIRST_LEDGER
    """The ledger at which the reader started. No rewind takes it further back."""
    database: str = ANY_DATABASE
    """The id of the database that issued the cursor, or `ANY_DATABASE` for one that was made from a ledger."""
    generation: int = 0
    """The number of the newest rewind that the reader has seen."""

    @staticmethod
    def at_ledger(ledger: int) -> str:
        """Returns the text of a cursor that resumes with the first row of `ledger`."""
        return str(Cursor.before(ledger))

    @classmethod
    def before(cls, ledger: int) -> "Cursor":
        """Returns the cursor of a reader that starts at `ledger`, which is clamped to the possible ledgers."""
        ledger = min(max(ledger, FIRST_LEDGER), LAST_LEDGER + 1)
        return cls(ledger, origin=ledger)

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        """Returns the cursor that `text` stands for, or raises ValueError."""
        if match := _TEXT.fullmatch(text):
            generation, origin, ledger, position, served = (int(part, 16) for part in match.groups()[1:])
            if FIRST_LEDGER <= origin <= ledger <= LAST_LEDGER + 1 and max(position, generation) <= LAST_POSITION:
                return cls(ledger, position, min(served, 1 << 24), origin, match[1], generation)
        raise ValueError("not a cursor of the feed; pass one that it gave you")

    def moved_to(self, ledger: int, position: int = 0, served: int = 0) -> "Cursor":
        """Returns the same reader's cursor at another place."""
        return Cursor(ledger, position, served, self.origin, self.database, self.generation)

    @property
    def last_entered(self) -> int:
        """The newest ledger of which the reader has passed some or all rows."""
        return self.ledger if self.position or self.served else self.ledger - 1

    @property
    def template(self) -> str:
        """This reader's cursor text, to be filled in by `% (ledger, position, served)`.

        That is quicker than `moved_to`.
        """
        return f"c1-{self.database}-{self.generation:x}-{self.origin:x}-%x-%x-%x"

    def __str__(self) -> str:
        return self.template % self[:3]


def row_ids(table: str, ids: Iterable[str], key_columns: Sequence[Iterable[object]]) -> list[str]:
    """Returns each row's id, which is the same in the feed and in dumps.

    An id is the table's name, the id of the row's event or storage change, and the row's key as JSON if it has one.
    """
    if not key_columns:
        return [f"{table}:{source_id}" for source_id in ids]
    return [
        f"{table}:{source_id}:{msgspec.json.encode(key).decode()}"
        for source_id, *key in zip(ids, *key_columns, strict=True)
    ]
