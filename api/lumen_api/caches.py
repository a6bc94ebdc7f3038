"""What a worker remembers between requests. Callers choose what is looked up, so each cache is bounded by size."""

import threading
from collections.abc import Hashable
from typing import Any

import msgspec
from cachetools import FIFOCache

from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.interfaces.specs import StoredSpec

MAX_FACT_BYTES = MAX_SPEC_BYTES = 32_000_000
_ENTRY_BYTES, _ITEM_BYTES = 500, 250
PARSED_BYTES_PER_JSON_BYTE = 4


def _estimated_bytes(value: object) -> int:
    """The items of a collection are taken to be small. Whoever stores larger ones adds their size."""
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
    """What holds until the next write. A request relies on what it has looked up, so nothing is ever evicted.
    Once this is full, the next request starts a new one."""

    size = 0

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.size += _ENTRY_BYTES + _estimated_bytes(key) + _estimated_bytes(value)
        super().__setitem__(key, value)

    @property
    def is_full(self) -> bool:
        return self.size > MAX_FACT_BYTES


def _spec_bytes(spec: StoredSpec) -> int:
    return _ENTRY_BYTES + PARSED_BYTES_PER_JSON_BYTE * len(msgspec.json.encode(spec))


class WorkerCache:
    """Everything that one worker remembers."""

    def __init__(self) -> None:
        self.current = -1, ReadCache()
        """Threads replace the pair and never clear it, so that none sees it change under it."""
        self.specs: FIFOCache[str, StoredSpec] = FIFOCache(MAX_SPEC_BYTES, _spec_bytes)
        self.specs_lock = threading.Lock()
