"""Holds what a worker caches between requests. Callers choose what is looked up, so each cache is bounded by size.

The database's *revision* is a counter that every write increases.
"""

import threading
from collections.abc import Hashable
from typing import Any

import msgspec
from cachetools import FIFOCache

from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.interfaces.specs import StoredSpec

MAX_READ_CACHE_BYTES = MAX_SPEC_BYTES = 32_000_000
_ENTRY_BYTES, _ITEM_BYTES = 500, 250
PARSED_BYTES_PER_JSON_BYTE = 4


def _estimated_bytes(value: object) -> int:
    """Returns a rough size of the value, assuming that the items of a collection are small.

    Code that caches larger items adds their size with `Reader.add_cached_bytes`.
    """
    match value:
        case tuple():
            return sum(map(_estimated_bytes, value))
        case str() | bytes():
            return len(value)
        case list() | dict() | set() | frozenset():
            return _ITEM_BYTES * len(value)
        case Ranges():
            return _ITEM_BYTES * len(list(value))
    return 0


class ReadCache(dict[Hashable, Any]):
    """Caches query results that stay true for one revision, and keeps an estimate of their size.

    Nothing is evicted, because a request relies on what it has looked up. Once this is full, the next request starts a
    new one.
    """

    size = 0

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.size += _ENTRY_BYTES + _estimated_bytes(key) + _estimated_bytes(value)
        super().__setitem__(key, value)

    @property
    def is_full(self) -> bool:
        return self.size > MAX_READ_CACHE_BYTES


def _spec_bytes(spec: StoredSpec) -> int:
    return _ENTRY_BYTES + PARSED_BYTES_PER_JSON_BYTE * len(msgspec.json.encode(spec))


class WorkerCache:
    """Everything that one worker caches."""

    def __init__(self) -> None:
        self.current = -1, ReadCache()
        """A revision and its cache. Threads replace the pair and never clear it, since others may be using it."""
        self.specs: FIFOCache[str, StoredSpec] = FIFOCache(MAX_SPEC_BYTES, _spec_bytes)
        """Contract interfaces by WASM hash. They never change, so they outlive revisions."""
        self.specs_lock = threading.Lock()
