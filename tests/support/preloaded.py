"""What `forks` starts commands from: a process that has made their slow imports."""

import atexit
import gc
import os
import sys

import lumen_etl.cli.commands.backfill
import lumen_etl.cli.commands.follow
import lumen_etl.pipeline.interfaces.fetcher  # noqa: F401
from lumen_etl.cli.main import main
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.testing import Chain
from lumen_etl.testing.economy import simulated_transactions
from lumen_etl.xdr.program import value_program
from lumen_etl.xdr.scan import Scanner

# Numba and the XDR programs load once for all. Polars must not start its threads before the fork.
_chain = Chain()
Scanner(network=_chain.network).scan_one(_chain.meta(_chain.close(*simulated_transactions(2))))
load_catalog()  # This caches the built-in plugins' fingerprints.
value_program()
gc.freeze()


def lumen_etl_command(arguments):
    sys.argv = ["lumen-etl", *arguments]
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves without them.


def enter(target, arguments, environment, folder, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    (target or lumen_etl_command)(arguments)
