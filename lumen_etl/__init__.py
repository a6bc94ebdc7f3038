"""Stellar and Soroban contract data into PostgreSQL."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lumen_etl.pipeline.reading import read as read

__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    """Imports `read` on first use, because it loads Polars and Numba, which the client does not need."""
    if name == "read":
        return importlib.import_module("lumen_etl.pipeline.reading").read
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
