"""Runs the private PostgreSQL server, which is used when DATABASE_URL is not set.

The server starts with the first process that needs it, and stops with the last.
"""

import asyncio
import fcntl
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import platformdirs
import psycopg

from lumen_etl.errors import StoreError
from lumen_etl.net.free_ports import reserve_port

MAJOR_VERSION = 17
_USER = "lumen"
_START_TIMEOUT_SECS = 600  # Recovery after a crash replays up to max_wal_size.
_SERVER_SETTINGS: dict[str, object] = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "shared_buffers": "512MB",
    # A table filled in the transaction that creates it is then synced at commit instead of written twice.
    "wal_level": "minimal",
    "max_wal_senders": 0,
    "max_wal_size": "2GB",
    "backend_flush_after": "2MB",
    "default_toast_compression": "lz4",
    # A query that reads every segment of a table needs a lock for each.
    "max_locks_per_transaction": 512,
    "client_connection_check_interval": "1s",
    "timezone": "UTC",
    # The role and the bookkeeping schema are both named `lumen`, so by default people's tables would go in that schema.
    "search_path": 'public, "$user"',
}


class Cluster:
    """The private server of one home folder, shared by all the processes that use that folder.

    The processes coordinate through three file locks, which the kernel frees however a process dies. `control` is held
    while the server is started or stopped, `users` is shared by the processes that use it, and the server holds
    `server`.
    """

    def __init__(self, home: Path, **server_settings: object) -> None:
        self._settings = _SERVER_SETTINGS | server_settings
        self.folder = home / "postgres"
        self._data = self.folder / "data"
        self._log = self.folder / "server.log"

    def url(self, database: str) -> str:
        password, port = ((self.folder / name).read_text() for name in ("password", "port"))
        return f"postgresql://{_USER}:{password}@127.0.0.1:{port}/{database}?sslmode=disable&gssencmode=disable"

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the server running during a `with` block, and stops it afterwards if no other process uses it."""
        with self._in_use():
            self.ensure_running()
            yield

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Creates and launches the server in a thread, so that a block which will use it can do other work first.

        The block must still enter `running`, which waits for the server and raises any error that the thread met.
        """

        def launch(stack: ExitStack) -> None:
            stack.enter_context(self._in_use())
            with _locked(self.folder / "control.lock"):
                if not self._is_server_alive():
                    self._launch()

        with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
            if (_programs_prefix() / "installed").exists():  # A block that fails early must not wait for a download.
                thread.submit(launch, stack)
            yield

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Counts this process among the server's users during a `with` block. The last to leave stops the server."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            users = (self.folder / "users.lock").open("a")
        except OSError as error:
            raise StoreError(f"cannot use {self.folder} (set by LUMEN_HOME): {error.strerror}") from error
        with users:
            try:
                fcntl.flock(users, fcntl.LOCK_SH)
                yield
            finally:
                with _locked(self.folder / "control.lock"):
                    fcntl.flock(users, fcntl.LOCK_UN)
                    if _try_lock(users):
                        self.stop()
                        fcntl.flock(users, fcntl.LOCK_UN)

    def ensure_running(self) -> None:
        """Starts the server if it is not running, or has died. Call it inside `running`."""
        with _locked(self.folder / "control.lock"):
            self._start()

    def is_in_use(self) -> bool:
        """Returns whether any process is inside `running`, and so keeps the server up."""
        if not os.access(self.folder / "users.lock", os.W_OK):
            return False
        with _locked(self.folder / "control.lock"), (self.folder / "users.lock").open("a") as users:
            return not _try_lock(users)

    def _is_server_alive(self) -> bool:
        with (self.folder / "server.lock").open("a") as server:
            return not _try_lock(server)

    def _start(self) -> None:
        """Launches the server unless it is alive, and waits until it accepts a connection."""
        deadline = time.monotonic() + _START_TIMEOUT_SECS
        launched = False
        while time.monotonic() < deadline:
            if not self._is_server_alive():
                if launched:
                    break
                self._launch()
                launched = True
            with suppress(psycopg.OperationalError):
                psycopg.connect(self.url("postgres"), connect_timeout=5).close()
                return
            time.sleep(0.02)
        last_lines = "\n".join(self._log.read_text(errors="replace").splitlines()[-5:])
        raise StoreError(f"the private PostgreSQL did not start. The end of {self._log}:\n{last_lines}")

    def _launch(self) -> None:
        """Starts the server's process, which inherits the `server` lock, without waiting for it to be ready."""
        programs = install_postgres()
        if not self._data.exists():
            self._create(programs)
        # No server holds the lock, so any process id file was left by one that crashed.
        (self._data / "postmaster.pid").unlink(missing_ok=True)
        options = [f"--{name}={value}" for name, value in {**self._settings, "port": self._choose_port()}.items()]
        with _locked(self.folder / "server.lock") as server, self._log.open("a") as log:
            subprocess.Popen(
                [*without_root(), programs / "postgres", "-D", self._data, *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=_SERVER_ENVIRONMENT,
                pass_fds=[server.fileno()],
                start_new_session=True,
            )

    def _create(self, programs: Path) -> None:
        """Runs `initdb` in a draft folder and renames that, so that a crash leaves no half-made data folder."""
        for abandoned in self.folder.glob("data.new-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        draft, password = self.folder / f"data.new-{os.getpid()}", self.folder / "password"
        password.touch(mode=0o600)
        password.write_text(secrets.token_hex(32))
        # The password is random, so stretching it would only slow each of Dagster's many connections.
        options = ["--auth=scram-sha-256", "--set=scram_iterations=1", "--encoding=UTF8", "--no-locale"]
        command: list[str | Path] = [programs / "initdb", "-D", draft, "-U", _USER, "--pwfile", password, *options]
        result = subprocess.run(
            [*without_root(), *command], capture_output=True, text=True, cwd="/", env=_SERVER_ENVIRONMENT
        )
        if result.returncode:
            raise StoreError(f"could not create the private PostgreSQL in {self.folder}: {result.stderr.strip()}")
        draft.rename(self._data)

    def _choose_port(self) -> int:
        """Records and returns a free port. It prefers the last one, so that saved connections keep working."""
        record = self.folder / "port"
        try:
            socket.create_server(("127.0.0.1", port := int(record.read_text()))).close()
        except (OSError, ValueError):
            port = reserve_port()
        record.write_text(str(port))
        return port

    def stop(self) -> None:
        """Asks the server for a fast shutdown, and waits until it has exited."""
        while self.folder.exists() and self._is_server_alive():
            with suppress(FileNotFoundError, ProcessLookupError, IndexError):
                os.kill(int((self._data / "postmaster.pid").read_text().split()[0]), signal.SIGINT)
            time.sleep(0.02)


_SERVER_ENVIRONMENT = {
    "PATH": os.environ.get("PATH", os.defpath),
    "LC_ALL": "C",
    # Otherwise glibc returns each batch's memory to the kernel, and a tenth of a rebuild goes on clearing pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


def _programs_prefix() -> Path:
    return platformdirs.user_cache_path("lumen-etl") / f"postgresql-{MAJOR_VERSION}"


def install_postgres() -> Path:
    """Returns the folder of the PostgreSQL programs, which all of a user's homes share.

    The programs are fetched from conda-forge on first use.
    """
    prefix = _programs_prefix()
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with _locked(prefix.with_suffix(".lock")):
        if not (prefix / "installed").exists():
            print(f"Installing PostgreSQL {MAJOR_VERSION} in {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install(prefix))
            except Exception as error:
                raise StoreError(f"could not install PostgreSQL ({error}); set DATABASE_URL to use your own") from error
            (prefix / "installed").touch()
    return prefix / "bin"


async def _install(prefix: Path) -> None:
    import rattler

    wanted = [f"postgresql {MAJOR_VERSION}.*"]
    packages = await rattler.solve(["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, prefix, show_progress=False)


def without_root() -> list[str]:
    """Returns the words to put before a PostgreSQL command so that it does not run as root, which it refuses to.

    The list is empty for any other user. The command runs as `nobody`, but keeps root's right to open any file. So no
    permission has to be loosened, and other processes of `nobody` stay locked out.
    """
    if os.geteuid():
        return []
    if not shutil.which("setpriv"):
        raise StoreError("as root, the private PostgreSQL needs setpriv (util-linux); install it or set DATABASE_URL")
    nobody = pwd.getpwnam("nobody")
    identity = [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    access = ["--securebits=+no_setuid_fixup", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return ["setpriv", *identity, *access]


@contextmanager
def _locked(path: Path) -> Iterator[IO[str]]:
    """Holds an exclusive lock on a file during a `with` block, waiting for it if need be."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _try_lock(file: IO[str]) -> bool:
    """Takes an exclusive lock on a file without waiting, and returns whether it got it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
