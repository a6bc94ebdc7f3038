"""What a service's process does."""

import itertools
import os
import signal
import sys
import traceback

import psycopg

from lumen_etl.client import Client, PostgresSink
from lumen_etl.store.write import loading, staging, writer
from tests.simulation.sabotage import SABOTAGES
from tests.support import fold_consumer

UNCAUGHT = 70


def run(arguments, *, fuse, swaps, sabotage):
    from tests.support.preloaded import lumen_etl_command

    if swaps:
        staging._MIN_ROWS_TO_SWAP, staging._BULK_ADVANTAGE = 1, 10**6
        loading._BYTES_WORTH_A_CONNECTION, writer._ROWS_WORTH_A_CONNECTION = 10_000, 40
    if sabotage:
        SABOTAGES[sabotage]()
    if fuse:
        _die_at_statement(fuse)
    if arguments[0] == "consume":
        return _consume(*arguments[1:])
    try:
        return lumen_etl_command(arguments)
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
