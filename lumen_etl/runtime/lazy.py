"""Defers the import of a module until its first use, for modules that are slow to import and often not needed."""

import importlib
from typing import Any


class _LazyModule:
    """Stands in for a module. It is thread-safe, which `importlib.util.LazyLoader` is not before Python 3.12."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


def lazy_module(name: str) -> Any:
    """Returns an object that imports the named module when one of its attributes is first read."""
    return _LazyModule(name)
