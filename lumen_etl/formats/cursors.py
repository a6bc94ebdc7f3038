"""A place in the feed. Callers treat its text as opaque."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from lumen_etl.chain.positions import LAST_POSITION
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER

ANY_DATABASE = "0"
_TEXT = re.compile("c1" + "-([0-9a-f]{1,16})" * 6)


class Cursor(NamedTuple):
    ledger: int
    position: int = 0
    served: int = 0
    """How many rows at that position are behind it."""
    origin: int = FIRST_LEDGER
    """The ledger at which its reader started. No rewind goes further back."""
    database: str = ANY_DATABASE
    generation: int = 0
    """The newest rewind that its reader has heard of."""

    @staticmethod
    def at_ledger(ledger: int) -> str:
        """Resumes with the first row of that ledger."""
        return str(Cursor.before(ledger))

    @classmethod
    def before(cls, ledger: int) -> "Cursor":
        ledger = min(max(ledger, FIRST_LEDGER), LAST_LEDGER + 1)
        return cls(ledger, origin=ledger)

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if match := _TEXT.fullmatch(text):
            generation, origin, ledger, position, served = (int(part, 16) for part in match.groups()[1:])
            if FIRST_LEDGER <= origin <= ledger <= LAST_LEDGER + 1 and max(position, generation) <= LAST_POSITION:
                return cls(ledger, position, min(served, 1 << 24), origin, match[1], generation)
        raise ValueError("not a cursor of the feed; pass one that it gave you")

    def moved_to(self, ledger: int, position: int = 0, served: int = 0) -> "Cursor":
        return Cursor(ledger, position, served, self.origin, self.database, self.generation)

    @property
    def last_entered(self) -> int:
        """The newest ledger that it has passed some or all of."""
        return self.ledger if self.position or self.served else self.ledger - 1

    @property
    def template(self) -> str:
        """The text of `moved_to`, for the % operator."""
        return f"c1-{self.database}-{self.generation:x}-{self.origin:x}-%x-%x-%x"

    def __str__(self) -> str:
        return self.template % self[:3]


def row_ids(table: str, ids: Iterable[str], key_columns: Sequence[Iterable[object]]) -> list[str]:
    """What names a row in the feed and in dumps alike: its table, its event or change, and its key as JSON."""
    if not key_columns:
        return [f"{table}:{own}" for own in ids]
    return [f"{table}:{own}:{msgspec.json.encode(key).decode()}" for own, *key in zip(ids, *key_columns, strict=True)]
