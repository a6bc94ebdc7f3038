"""Runs the API in worker processes of the Granian web server."""

import ctypes
import gc
import logging
import os
import platform
import signal
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.log import LogLevels

from lumen_api.access.guard import THREADS
from lumen_etl.config.settings import Settings, host_and_port
from lumen_etl.errors import ConfigError, LumenError
from lumen_etl.runtime.concurrency import CORES
from lumen_etl.runtime.startup import tune_process
from lumen_etl.store.postgres.database import Database

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # The values are from glibc's malloc.h.
_KEPT_HEAP_BYTES = 32_000_000


def _share_one_heap() -> None:
    """Makes all threads allocate from one heap, which keeps enough free memory for a long page of the feed.

    By default glibc gives threads separate heaps, and each would keep the memory of the largest reply that it ever
    built. It would also return a long page's buffers to the kernel, which must then clear them for the next page.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_ARENA_MAX, 1)
        set_option(_M_TRIM_THRESHOLD, _KEPT_HEAP_BYTES)
        set_option(_M_MMAP_THRESHOLD, _KEPT_HEAP_BYTES // 2)


def _load_worker_app(settings: Settings, database: Database, failure: Path) -> Any:
    """Builds the application in a worker. If that fails, it writes the error to `failure` and stops the server."""
    tune_process()
    # These imports are late because prometheus_client reads its folder from the environment on import.
    from lumen_api.app import create_app
    from lumen_api.reloading import ReloadingApp
    from lumen_etl.pipeline.plugins.handover import current_handover

    _share_one_heap()
    try:
        handover = current_handover()
        app = ReloadingApp(settings, database, handover) if handover else create_app(settings, database)
    except LumenError as error:  # Another worker would only fail in the same way.
        failure.write_text(str(error))
        os.kill(os.getppid(), signal.SIGTERM)
        sys.exit(0)
    # A quick request takes the GIL many times, and waits this long each time behind a request that is computing.
    sys.setswitchinterval(0.001)
    gc.freeze()  # Each full collection would otherwise pause a request for tens of ms.
    return app


def _is_not_about_threads(record: logging.LogRecord) -> bool:
    """Filters out Granian's warning that we use many threads. Most only wait, and callers' shares bound the rest."""
    return "Python threads" not in record.getMessage()


def serve(settings: Settings, database: Database) -> None:
    """Serves the API until SIGINT or SIGTERM. Raises `ConfigError` if a worker could not build the application."""
    logging.getLogger("_granian").addFilter(_is_not_about_threads)
    host, port = host_and_port(settings.api_bind_addr)
    with tempfile.TemporaryDirectory(prefix="lumen-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        server = Granian(
            "lumen_api",
            address=str(socket.getaddrinfo(host, port)[0][4][0]),
            port=port,
            interface=Interfaces.WSGI,
            workers=settings.api_workers or min(CORES, 4),
            blocking_threads=THREADS,
            backpressure=THREADS,
            http=HTTPModes.http1,  # One HTTP/2 connection could keep hundreds of unread replies in memory.
            websockets=False,
            respawn_failed_workers=True,
            workers_kill_timeout=5,
            log_level=LogLevels.warning,
        )
        failure = Path(folder) / "failure"
        server.serve(target_loader=partial(_load_worker_app, settings, database, failure), wrap_loader=False)
        if failure.exists():
            raise ConfigError(failure.read_text())
