"""Decorators that compile functions with Numba.

A *kernel* is a compiled function that Python calls, and a *helper* is one that only kernels call. Neither allocates
memory, so they run without the GIL or reference counts.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
import platformdirs
from numba.core.caching import FunctionCache, UserProvidedCacheLocator

F = TypeVar("F", bound=Callable[..., Any])
Ints = npt.NDArray[np.int64]
Buffer = npt.NDArray[np.uint8]

_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _cache_folder() -> str:
    """Returns the folder for compiled kernels, named after a hash of all the source that kernels use.

    Numba notices a change only in a kernel's own file, so it would otherwise keep stale code for a changed helper.
    """
    package = Path(__file__).parents[1]
    files = [*package.glob("native/*.py"), *package.glob("xdr/**/*.py"), package / "chain/positions.py"]
    files += [package / f"store/postgres/{name}.py" for name in ("hashing", "hash_columns", "row_encoding")]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]
    return str(Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("lumen-etl")) / "kernels" / digest)


_CACHE_FOLDER = _cache_folder()


class SharedCacheLocator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Keeps kernels by their source alone. Numba's default adds the install's path, so each install would compile."""

    def get_cache_path(self) -> str:
        return str(Path(_CACHE_FOLDER, Path(self._py_file).parent.name))


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Loads a kernel's machine code without first setting up Numba's compiler, which takes a quarter of a second.

    Numba does that because other code may need its runtime, which kernels do not use.
    """

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)


def kernel(function: F) -> F:
    """Compiles a function that Python calls, and keeps the machine code for later processes."""
    config = numba.config
    usual = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = _CACHE_FOLDER, f"{__name__}.SharedCacheLocator,InTreeCacheLocator"
    try:
        dispatcher = numba.njit(**_OPTIONS)(function)
        dispatcher._cache = _KernelCache(function)  # This is what `cache=True` does with Numba's own class.
        return cast(F, dispatcher)
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = usual


def helper(function: F) -> F:
    """Compiles a function that only kernels call."""
    return cast(F, numba.extending.register_jitable(**_OPTIONS)(function))
