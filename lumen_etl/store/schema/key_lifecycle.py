"""Describes which rows create and delete a latest table's keys, so that retention can drop the deleted keys."""

from collections.abc import Collection
from typing import NamedTuple

Pattern = Collection[tuple[str, str]]
"""Pairs of a column's name and a text. A row matches if each of the columns has its text."""


class KeyLifecycle(NamedTuple):
    """The patterns of the rows that create a key and that delete one. A row need only match one pattern."""

    created_when: tuple[Pattern, ...]
    deleted_when: tuple[Pattern, ...]
