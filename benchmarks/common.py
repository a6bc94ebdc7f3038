"""What the benchmarks share."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers, lumen_command
from lumen_etl.config.settings import Settings
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import Connection, connect, open_database

# These undo the private server's tuning. Above all, a stock server keeps a write-ahead log for replicas.
_STOCK_SETTINGS = {
    "shared_buffers": "128MB",
    "wal_level": "replica",
    "max_wal_senders": 10,
    "max_wal_size": "1GB",
    "backend_flush_after": 0,
    "default_toast_compression": "pglz",
    "max_locks_per_transaction": 64,
    "client_connection_check_interval": 0,
}

Timings = Iterator[tuple[str, float]]
"""The name of each thing that was timed, and its seconds."""


@dataclass
class Home:
    """A new LUMEN_HOME, and commands that run in it with none of the caller's settings."""

    folder: Path
    variables: dict[str, str]

    def start(
        self, *arguments: object, is_quiet: bool = False, pipe: int | None = None, **variables: object
    ) -> subprocess.Popen[bytes]:
        """`pipe` becomes the command's input and output."""
        environment = {name: value for name, value in os.environ.items() if name.lower() not in Settings.model_fields}
        environment |= self.variables | {name.upper(): str(value) for name, value in variables.items()}
        command = lumen_command(*map(str, arguments))
        output = pipe or (subprocess.DEVNULL if is_quiet else sys.stderr)
        return subprocess.Popen(command, cwd=self.folder, env=environment, stdin=pipe, stdout=output)

    def time(self, *arguments: object, **variables: object) -> tuple[float, int]:
        """Seconds from start to exit, and peak memory in MB."""
        started = time.perf_counter()
        _, status, usage = os.wait4(self.start(*arguments, **variables).pid, 0)
        if status:
            sys.exit(f"lumen-etl {arguments[0]} failed")
        return time.perf_counter() - started, usage.ru_maxrss // 1024

    @contextmanager
    def running(self, *arguments: object, **variables: object) -> Iterator[subprocess.Popen[bytes]]:
        process = self.start(*arguments, **variables)
        try:
            yield process
        finally:
            process.terminate()
            process.wait()

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        settings = Settings(_env_file=None, lumen_home=self.folder, database_url=self.variables.get("DATABASE_URL", ""))
        with open_database(settings) as database, database.connect() as connection:
            yield connection

    @contextmanager
    def api(self, **variables: object) -> Iterator[httpx.Client]:
        address = unused_address()
        with self.running("serve", "--bind", address, **variables) as server:
            while not answers(f"http://{address}/livez") and server.poll() is None:
                time.sleep(0.1)
            with httpx.Client(base_url=f"http://{address}", trust_env=False) as client:
                yield client


@contextmanager
def new_home() -> Iterator[Home]:
    with tempfile.TemporaryDirectory(prefix="lumen-benchmark-") as folder:
        yield Home(Path(folder), {"LUMEN_HOME": folder})


@contextmanager
def stock_home(checkout: Path | None = None) -> Iterator[Home]:
    """Yields a new home whose DATABASE_URL names a new server with PostgreSQL's default settings.

    With `checkout`, its commands run the version of Lumen ETL that is in that folder.
    """
    with new_home() as home:
        if checkout:
            folders = (checkout.resolve() / name for name in ("", "api", "plugins"))
            home.variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        cluster = Cluster(home.folder / "stock", **_STOCK_SETTINGS)
        with cluster.running():
            home.variables["DATABASE_URL"] = new_database(cluster, "lumen")
            yield home


@contextmanager
def scratch_home(home: Home) -> Iterator[Home]:
    """Yields the same folder with an empty database, on the home's private server, which must be running."""
    url = new_database(cluster := Cluster(home.folder), "scratch")
    try:
        yield Home(home.folder, home.variables | {"DATABASE_URL": url})
    finally:
        with connect(cluster.url("postgres")) as connection:
            connection.execute("drop database scratch with (force)")


def new_database(cluster: Cluster, name: str) -> str:
    with connect(cluster.url("postgres")) as connection:
        connection.execute(f"create database {name}")
    return cluster.url(name)


def show(name: str, value: object) -> None:
    print(f"{name:<58} {value}", flush=True)
