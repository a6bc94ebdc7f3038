"""Makes a process that Lumen ETL owns start and exit sooner. Code that users import as a library never calls it.

`python -m lumen_etl.runtime.startup MODULE ARGUMENTS...` runs another module's command line in such a process.
"""

import atexit
import gc
import os
import runpy
import sys

from lumen_etl.runtime.concurrency import CORES


def tune_process() -> None:
    """Sets the options of the whole process for speed. Call it before the slow imports."""
    # Imports make millions of objects. At its usual threshold, the collector would spend half a second on them.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # The collector would otherwise walk all those objects several times on exit.
    # Importing NumPy would start a thread for each core, which spins while it waits for matrices to multiply.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow's and Polars' allocators return freed memory within a second. Each batch of a backfill would then get fresh
    # pages, which the kernel must clear first.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "5000")
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:5000,muzzy_decay_ms:0")


def leave_cores_to_postgres() -> None:
    """Gives Polars half of the cores, unless the operator has chosen. Call it before Polars is imported.

    It suits the follower, whose frames are so small that waking another thread for them costs more than it saves.
    """
    os.environ.setdefault("POLARS_MAX_THREADS", str(max(CORES // 2, 1)))


def module_command(module: str, *arguments: str) -> list[str]:
    """Returns a command line that does what `python -m` does, in a process that calls `tune_process` first."""
    return [sys.executable, "-m", __name__, module, *arguments]


if __name__ == "__main__":
    tune_process()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
