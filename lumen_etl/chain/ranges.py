"""Sets of ledgers, stored as sorted, disjoint spans."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

FIRST_LEDGER = 2  # Genesis is ledger 1 and has no meta.
LAST_LEDGER = 2**31 - 2  # Ledger columns are int4, and PostgreSQL ranges end one past their last value.


class Span(NamedTuple):
    """The consecutive ledgers from `first` to `last`, both included."""

    first: int
    last: int

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    def split(self, every: int) -> Iterator["Span"]:
        """Cuts the span at each multiple of `every`, and yields the pieces."""
        for start in range(self.first // every * every, self.last + 1, every):
            yield Span(max(start, self.first), min(start + every - 1, self.last))

    def __str__(self) -> str:
        return str(self.first) if self.size == 1 else f"{self.first}-{self.last}"


class Ranges:
    """An immutable set of ledgers with the usual set operators. Iterating over it yields its spans in order."""

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        self._spans: list[Span] = []
        for first, last in sorted(spans):
            if first > last:
                continue
            if self._spans and first <= self._spans[-1].last + 1:
                self._spans[-1] = Span(self._spans[-1].first, max(last, self._spans[-1].last))
            else:
                self._spans.append(Span(first, last))

    @classmethod
    def of(cls, ledgers: Iterable[int]) -> "Ranges":
        return cls((ledger, ledger) for ledger in ledgers)

    @classmethod
    def union(cls, sets: Iterable["Ranges"]) -> "Ranges":
        return cls(span for ranges in sets for span in ranges)

    @property
    def size(self) -> int:
        return sum(span.size for span in self)

    @property
    def hull(self) -> "Ranges":
        """All the ledgers from this set's first to its last, including those that it lacks in between."""
        return Ranges([(self._spans[0].first, self._spans[-1].last)] if self._spans else [])

    def span_of(self, ledger: int) -> Span | None:
        """Returns the unbroken span that contains this ledger, or None if the set lacks it."""
        index = bisect_right(self._spans, ledger, key=lambda span: span.first)
        return self._spans[index - 1] if index and self._spans[index - 1].last >= ledger else None

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges([*self, *other])

    def __sub__(self, other: "Ranges") -> "Ranges":
        kept = []
        cuts = iter(other)
        cut = next(cuts, None)
        for first, last in self:
            while cut and cut.first <= last:
                kept.append((first, cut.first - 1))
                first = max(first, cut.last + 1)
                if cut.last > last:
                    break
                cut = next(cuts, None)
            kept.append((first, last))
        return Ranges(kept)

    def __and__(self, other: "Ranges") -> "Ranges":
        return self - (self - other)

    def __iter__(self) -> Iterator[Span]:
        return iter(self._spans)

    def __bool__(self) -> bool:
        return bool(self._spans)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self._spans == other._spans

    def __repr__(self) -> str:
        return f"Ranges({[tuple(span) for span in self]})"

    def __str__(self) -> str:
        shown = ", ".join(map(str, self._spans[:5])) or "none"
        return shown if len(self._spans) <= 5 else f"{shown} and {len(self._spans) - 5} more"
