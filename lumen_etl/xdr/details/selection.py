"""Lists the marks of certain kinds, so that the kernels which run on every ledger need not each step over all marks."""

from collections.abc import Collection

import numpy as np

from lumen_etl.native.jit import Ints, kernel
from lumen_etl.native.slices import scratch
from lumen_etl.xdr.walker import MARK_BITS


class MarkSelector:
    """Makes up to three lists of a ledger's marks, one for each set of kinds. It reuses the lists' memory."""

    def __init__(self, *kinds_of_lists: Collection[int]) -> None:
        self._lists_of_kind = np.zeros(1 << MARK_BITS, np.int64)
        for bit, kinds in enumerate(kinds_of_lists):
            self._lists_of_kind[list(kinds)] |= 1 << bit
        self._lists = scratch(0), scratch(0), scratch(0)

    def select(self, marks: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the numbers of the marks in each list, in order."""
        if len(self._lists[0]) < len(marks):
            self._lists = scratch(len(marks)), scratch(len(marks)), scratch(len(marks))
        first, second, third = self._lists
        firsts, seconds, thirds = _select(marks, self._lists_of_kind, first, second, third)
        return first[:firsts], second[:seconds], third[:thirds]


@kernel
def _select(marks: Ints, lists_of_kind: Ints, first: Ints, second: Ints, third: Ints) -> tuple[int, int, int]:
    """Fills the three lists and returns their lengths. `lists_of_kind` has a bit for each list that a kind is in.

    Every mark is written to every list, and kept only if the count moves on, since a branch would be mispredicted.
    """
    firsts = seconds = thirds = 0
    for number in range(1, marks[0] + 1):
        bits = lists_of_kind[marks[np.uint64(number)] & (1 << MARK_BITS) - 1]
        first[np.uint64(firsts)] = second[np.uint64(seconds)] = third[np.uint64(thirds)] = number
        firsts, seconds, thirds = firsts + (bits & 1), seconds + (bits >> 1 & 1), thirds + (bits >> 2)
    return firsts, seconds, thirds
