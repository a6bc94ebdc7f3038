"""What a latest table declares about the rows that create and delete its keys."""

from collections.abc import Collection
from typing import NamedTuple

Pattern = Collection[tuple[str, str]]
"""Columns, each with the text that it must have."""


class KeyLifecycle(NamedTuple):
    """A row counts if it matches any one of the patterns."""

    created_when: tuple[Pattern, ...]
    deleted_when: tuple[Pattern, ...]
