"""Keeps the services running as an operator would, and brings faults on them and on their database."""

import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import psycopg

from lumen_etl.cli.main import NEEDS_A_PERSON
from lumen_etl.errors import StoreError
from lumen_etl.store.postgres.database import connect
from tests.simulation import child
from tests.support.forks import Forked

_LONGEST_FUSES = {"follow": 700, "operator": 700, "dispatch": 400, "consume": 100, "serve": 400}  # In statements.


class Services:
    def __init__(self, site, seed, *, swaps, sabotage):
        self.is_stormy = False
        self.endings = Counter()
        self._site, self._options = site, {"swaps": swaps, "sabotage": sabotage}
        self._fuses = {name: random.Random(f"{seed} {name}") for name in _LONGEST_FUSES}
        self._queues, self._running, self._settings = {}, {}, {}

    def start(self, name, commands, **settings):
        """Runs each list of arguments in turn, and again until it succeeds."""
        self._queues[name], self._settings[name] = [list(map(str, arguments)) for arguments in commands], settings

    def is_done(self, name):
        return not self._queues[name]

    def tend(self):
        for name, queue in self._queues.items():
            if (process := self._running.get(name)) and process.returncode is not None:
                self.kill(name)
                self.endings[name, process.returncode] += 1
                assert process.returncode not in (NEEDS_A_PERSON, child.UNCAUGHT), f"{name} ended: see {name}.log"
                del queue[: process.returncode == 0]
            if queue and name not in self._running:
                rng, log = self._fuses[name], self._site.folder / f"{name}.log"
                # The consumer mostly gets its rows after a storm, once the operator has filled the gaps.
                is_doomed = name == "consume" or (self.is_stormy and rng.random() < 0.7)
                fuse = is_doomed and rng.randint(1, _LONGEST_FUSES[name])
                target = partial(child.run, fuse=fuse, **self._options)
                environment = self._site.environment(**self._settings[name])
                self._running[name] = Forked(queue[0], environment, self._site.folder, log, target)

    def run_until(self, condition, what, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"{what} did not happen in {seconds} s"
            self.run_for(0.1)

    def run_for(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.tend()
            time.sleep(0.03)

    def kill(self, name):
        if process := self._running.pop(name, None):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()

    def close(self):
        for name in list(self._running):
            self.kill(name)

    def suffer(self, fault, cluster, small_disk):
        match fault.split():
            case ["kill", name]:
                self.kill(name)
            case ["drop", "connections"]:
                with suppress(StoreError, psycopg.Error), connect(cluster.url("postgres")) as connection:
                    connection.execute(
                        """select pg_terminate_backend(pid) from pg_stat_activity
                           where datname <> 'postgres' and (state <> 'idle' or pid % 2 = 0)"""
                    )
            case ["restart"]:
                cluster.stop()
            case ["crash"]:  # No checkpoint, so it recovers from its log.
                os.kill(int((cluster.folder / "data/postmaster.pid").read_text().split()[0]), signal.SIGQUIT)
                cluster.stop()
            case ["full", "disk"] if small_disk:
                with (ballast := small_disk / "ballast").open("wb") as file, suppress(OSError):
                    os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(small_disk).free)
                self.run_for(1.5)
                ballast.unlink()
        cluster.ensure_running()
