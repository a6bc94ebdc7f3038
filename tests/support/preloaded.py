"""What `forks` starts commands from: a process that has made their slow imports."""

import atexit
import gc
import multiprocessing
import os
import sys
from importlib import import_module

from numba.core.dispatcher import Dispatcher

from lumen_api.extensions import Extensions
from lumen_etl.cli.main import main
from lumen_etl.net.tls import tls_context
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.testing import Chain
from lumen_etl.testing.economy import simulated_transactions
from lumen_etl.xdr.program import value_program
from lumen_etl.xdr.scan import Scanner

# Commands import these as they go.
for _module in (
    *(
        f"lumen_etl.cli.commands.{name}"
        for name in ("backfill", "dump", "extract", "follow", "rebuild", "snapshot", "status", "verify")
    ),
    "lumen_etl.pipeline.interfaces.fetcher",
    "dagster._core.execution.execute_in_process",
    "dagster._core.executor.in_process",
    "dagster._core.storage.fs_io_manager",
    # The API's own application cannot be among these, since prometheus_client reads the environment on import.
    *("lumen_api.server", "lumen_api.webhooks.dispatcher", "lumen_api.backend", "apiflask", "ariadne", "flask_cors"),
    "lumen_etl.client",
    "httpcore",
    "psycopg2.extras",
    "pyarrow.compute",
    "upath.implementations.local",
):
    import_module(_module)

# Numba and the XDR programs load once for all. Polars must not start its threads before the fork.
_chain = Chain()
Scanner(network=_chain.network).scan_one(_chain.meta(_chain.close(*simulated_transactions(2))))
for _kernel in [found for found in gc.get_objects() if type(found).__base__ is Dispatcher]:
    if _kernel.py_func.__module__.startswith("lumen_etl"):
        for _signature, *_ in _kernel._cache._cache_file._load_index():  # These are the ones that are compiled already.
            _kernel.compile(_signature)
load_catalog()  # This caches the built-in plugins' fingerprints.
Extensions.load(load_installation(None).plugins)  # This imports the plugins' routes.
value_program()
tls_context()
gc.freeze()


def lumen_etl_command(arguments):
    sys.argv = ["lumen-etl", *arguments]
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves without them.


def enter(target, arguments, environment, folder, log):
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # The API's workers then start as they do for a user.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    (target or lumen_etl_command)(arguments)
