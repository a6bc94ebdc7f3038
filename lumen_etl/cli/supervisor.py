"""Runs services as child processes. It merges their output into one log, restarts them, and stops them all on exit."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lumen_etl.config.environment import child_environment
from lumen_etl.config.settings import Settings
from lumen_etl.errors import NEEDS_A_PERSON, LumenError

_STOP_SECS, _RELOAD_STOP_SECS = 10, 3
_TICK_SECS = 0.03
_MAX_RESTART_DELAY_SECS = 30
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# Dagster prints every step of every run at DEBUG, and has no setting for that. We drop those lines; its UI has them.
_DAGSTER_PREFIX = re.compile(r"^[\d:+ -]{25} - [\w.]+ - ([A-Z]+) - (\w+ - [0-9a-f-]{36} - )?")
# With this prefix, Linux ends the children even if the supervisor is killed before it can stop them.
_DIE_WITH_PARENT = ["setpriv", "--pdeathsig=TERM"] if shutil.which("setpriv") else []
_print_lock = threading.Lock()


def log(name: str, text: str) -> None:
    """Prints a line of the shared log, under the name of the service that it is from."""
    with _print_lock, suppress(OSError):  # A closed terminal must not get in the way of stopping.
        print(f"{time.strftime('%H:%M:%S')} {name:<9}| {text}", flush=True)


@dataclass
class Service:
    """A command that runs as a child process, in `folder`, with `variables` added to the supervisor's environment."""

    name: str
    command: Sequence[str]
    folder: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    process: "subprocess.Popen[str] | None" = field(default=None, init=False)
    started_at: float = field(default=0, init=False)
    restart_at: float | None = field(default=None, init=False)
    muted: bool = field(default=False, init=False)
    restart_delay: float = field(default=0.5, init=False)
    kill_at: float | None = field(default=None, init=False)
    """When to kill the process, if it has been asked to stop."""

    def start(self, environment: Mapping[str, str]) -> None:
        self.started_at, self.restart_at, self.kill_at, self.muted = time.monotonic(), None, None, False
        self.process = subprocess.Popen(
            [*_DIE_WITH_PARENT, *self.command],
            cwd=self.folder,
            env={**environment, **self.variables, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            # Ctrl-C then reaches only the supervisor, and one process group holds all of the service's processes.
            start_new_session=True,
        )
        self.relay = threading.Thread(target=self._relay_output, args=[self.process], daemon=True)
        self.relay.start()

    def _relay_output(self, process: "subprocess.Popen[str]") -> None:
        """Copies the process's output to the shared log, without colours or Dagster's line prefixes."""
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                text = _COLOURS.sub("", line.rstrip())
                prefix = _DAGSTER_PREFIX.match(text)
                if text and not self.muted and not (prefix and prefix[1] == "DEBUG"):
                    log(self.name, text[prefix.end() :] if prefix else text)

    def signal_group(self, number: int) -> None:
        """Sends a signal to the service's process and to all that it has started."""
        if self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)

    def stop(self) -> None:
        """Asks the process to end, without waiting for that. The service stays stopped until `restart`."""
        self.restart_at = None
        if self.process and not self.kill_at:
            self.kill_at, self.muted = time.monotonic() + _RELOAD_STOP_SECS, True
            self.signal_group(signal.SIGTERM)

    def restart(self) -> None:
        """Has the supervisor start a new process as soon as the present one, if any, has ended."""
        self.stop()
        self.restart_at, self.restart_delay = time.monotonic(), 0.5

    def restart_if_ended(self, environment: Mapping[str, str]) -> None:
        """Schedules a restart if the process has ended, and starts it once that is due. It is called repeatedly.

        The delay doubles with each quick failure. A process that exits with NEEDS_A_PERSON is not restarted.
        """
        if self.process is None and self.restart_at and time.monotonic() >= self.restart_at:
            self.start(environment)
        if self.kill_at and time.monotonic() >= self.kill_at:
            self.signal_group(signal.SIGKILL)
        if self.process is None or (status := self.process.poll()) is None:
            return
        self.signal_group(signal.SIGKILL)
        self.relay.join(1)
        self.process = None
        if self.kill_at:
            return
        if status == NEEDS_A_PERSON:
            log("lumen", f"{self.name} has stopped and needs you; see its message above. The rest keeps running.")
            return
        ran_long = time.monotonic() - self.started_at > _MAX_RESTART_DELAY_SECS
        self.restart_delay = 1 if ran_long else min(2 * self.restart_delay, _MAX_RESTART_DELAY_SECS)
        self.restart_at = time.monotonic() + self.restart_delay
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        log("lumen", f"{self.name} {ending}; starting it again in {self.restart_delay:g} s")


class StopRequestedError(BaseException):
    """The supervisor got Ctrl-C or SIGTERM, or its terminal closed."""


class Supervisor:
    """A context manager that keeps services running, and stops them when the block ends or a signal arrives.

    Every service gets `settings` through its environment. `folder` is a temporary folder for the services' files.
    """

    def __init__(self, settings: Settings) -> None:
        self._environment = child_environment(settings)
        self._services: list[Service] = []
        self._stopping = False
        self.on_tick: Callable[[], None] = lambda: None
        """This is called many times a second while `run_until` runs."""

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="lumen-"))  # Its path is short enough for a Unix socket.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._request_stop)
        return self

    def _request_stop(self, *_: object) -> None:
        self._stopping = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        log("lumen", "Stopping")
        running = [service for service in self._services if service.process]
        for service in running:
            service.muted = True  # Each service would log errors as the others stop.
        for service in running:
            service.signal_group(signal.SIGTERM)
        deadline = time.monotonic() + _STOP_SECS
        for service in running:
            assert service.process
            with suppress(subprocess.TimeoutExpired):
                service.process.wait(max(deadline - time.monotonic(), 0))
            service.signal_group(signal.SIGKILL)
            service.process.wait()
        shutil.rmtree(self.folder)
        return kind is StopRequestedError

    def start(self, service: Service) -> None:
        self._services.append(service)
        service.start(self._environment)

    def run_until(self, condition: Callable[[], bool]) -> None:
        """Keeps the services running until the condition holds. Raises StopRequestedError after a signal."""
        while not condition():
            for service in self._services:
                service.restart_if_ended(self._environment)
            self.on_tick()
            time.sleep(_TICK_SECS)
            if self._stopping:
                raise StopRequestedError

    def run_once(self, service: Service) -> None:
        """Runs a command to its end, without restarting it. Raises LumenError if it fails."""
        service.start(self._environment)
        process = service.process
        assert process
        try:
            self.run_until(lambda: process.poll() is not None)
        finally:
            service.signal_group(signal.SIGKILL)
        service.relay.join(1)
        if process.wait():
            raise LumenError(f"{service.name} failed; see its message above")
