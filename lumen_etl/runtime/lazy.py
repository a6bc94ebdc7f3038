"""Modules that are imported when first used, for those that cost a second and are often not needed."""

import importlib
from typing import Any


class _LazyModule:
    """Unlike `importlib.util.LazyLoader` before Python 3.12, it is safe to use from several threads."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


def lazy_module(name: str) -> Any:
    return _LazyModule(name)
