"""A job plays one round after another. Each job has its own PostgreSQL and disk, since faults strike those."""

import logging
import shutil
import subprocess
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple

from lumen_etl.config.settings import Settings
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import open_database
from tests.simulation.rounds import Server, play
from tests.support.databases import MIGRATED, Databases


class Tally(NamedTuple):
    """The counts of rounds that all the jobs share."""

    begun: Synchronized
    agreed: Synchronized


def play_rounds(seeds, tally, can_mount, sabotage):
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    with _server(can_mount) as server:
        while (number := _increment(tally.begun)) <= len(seeds):
            if _agrees(seeds[number - 1], server, sabotage):
                _increment(tally.agreed)


def _increment(counter):
    with counter.get_lock():
        counter.value += 1
        return counter.value


@contextmanager
def _server(can_mount):
    with ExitStack() as stack:
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lumen-disk-")))
        if can_mount:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
        cluster = Cluster(disk, shared_buffers="32MB", max_wal_size="64MB", min_wal_size="32MB")
        stack.enter_context(cluster.running())
        databases = Databases(cluster)
        databases.create(MIGRATED, "template0")
        with open_database(Settings(_env_file=None, database_url=cluster.url(MIGRATED))):
            pass
        yield Server(cluster, databases, disk if can_mount else None)


def _agrees(seed, server, sabotage):
    """Plays a round, and prints its outcome."""
    folder, started = Path(tempfile.mkdtemp(prefix=f"lumen-seed-{seed}-")), time.monotonic()
    try:
        scenario, wrong, endings = play(seed, server, folder, sabotage=sabotage)
        problem = wrong and f"not as in a clean run: {', '.join(wrong)}"
    except Exception as error:  # The other rounds still have something to tell.
        (folder / "round.log").write_text(traceback.format_exc())
        problem = str(error) or repr(error)
    if problem:
        print(f"Seed {seed} FAILED, {problem}. Logs: {folder}. Again: python -m tests.simulation {seed}", flush=True)
        return False
    died, seconds = sum(count for (_, status), count in endings.items() if status), time.monotonic() - started
    print(f"Seed {seed} ({scenario}) agrees, in {seconds:.0f} s; {died} processes died of faults", flush=True)
    shutil.rmtree(folder)
    return True
