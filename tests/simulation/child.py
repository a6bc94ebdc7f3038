"""A service's process. It is forked from one that has made these imports, so that a restart takes no seconds."""

import gc
import itertools
import os
import signal
import sys
import traceback

import psycopg

import lumen_etl.cli.backfill
import lumen_etl.cli.follow
import lumen_etl.pipeline.learner  # noqa: F401
from lumen_etl.cli.main import main
from lumen_etl.client import Client, PostgresSink
from lumen_etl.store import loading, staging, writer
from lumen_etl.testing import Chain
from lumen_etl.xdr.program import value_program
from lumen_etl.xdr.scan import Scanner
from tests import fold_consumer
from tests.simulation.sabotage import SABOTAGES

UNCAUGHT = 70

# Numba and the XDR programs load once for all. Polars must not start its threads before the fork.
_chain = Chain()
Scanner().scan_one(_chain.meta(_chain.close()))
value_program()
gc.freeze()


def run(arguments, environment, log, *, fuse, swaps, sabotage):
    os.setsid()
    os.chdir(log.parent)
    os.environ.update(environment)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if swaps:
        staging._MIN_ROWS_TO_SWAP, staging._BULK_ADVANTAGE = 1, 10**6
        loading._BYTES_WORTH_A_CONNECTION, writer._ROWS_WORTH_A_CONNECTION = 10_000, 40
    if sabotage:
        SABOTAGES[sabotage]()
    if fuse:
        _die_at_statement(fuse)
    if arguments[0] == "consume":
        return _consume(*arguments[1:])
    sys.argv = ["lumen-etl", *arguments]
    try:
        return main()
    except Exception:
        traceback.print_exc()
        sys.exit(UNCAUGHT)


def _die_at_statement(number):
    """Spreads kills evenly over the steps of a write, which a timer would mostly miss."""
    execute, counter = psycopg.Cursor.execute, itertools.count(1)

    def counted(*args, **kwargs):
        if next(counter) == number:
            os.killpg(0, signal.SIGKILL)
        return execute(*args, **kwargs)

    psycopg.Cursor.execute = counted


def _consume(api, sink_url, first, mode):
    sink = PostgresSink(sink_url, "fold", ["moves"], on_rollback=fold_consumer.undo)
    client = Client(api, retry_delay=0.05)
    client.consume(
        fold_consumer.apply, table="transfers", limit=4, sink=sink, from_ledger=int(first), tail=mode == "tail"
    )
