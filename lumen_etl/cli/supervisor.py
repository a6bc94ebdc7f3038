"""Runs services as child processes: one log, restarts, and nothing left behind."""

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

_STOP_SECS = 10
_MAX_RESTART_DELAY_SECS = 30
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# Dagster prints every step of every run at DEBUG, and has no setting for that. Its UI keeps them all.
_DAGSTER_PREFIX = re.compile(r"^[\d:+ -]{25} - [\w.]+ - ([A-Z]+) - (\w+ - [0-9a-f-]{36} - )?")
# Should the supervisor itself be killed, Linux can still end its children.
_DIE_WITH_PARENT = ["setpriv", "--pdeathsig=TERM"] if shutil.which("setpriv") else []
_printing = threading.Lock()


def log(name: str, text: str) -> None:
    with _printing, suppress(OSError):  # A closed terminal must not get in the way of stopping.
        print(f"{time.strftime('%H:%M:%S')} {name:<9}| {text}", flush=True)


@dataclass
class Service:
    name: str
    command: Sequence[str]
    folder: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    process: "subprocess.Popen[str] | None" = field(default=None, init=False)
    started_at: float = field(default=0, init=False)
    restart_at: float | None = field(default=None, init=False)
    muted: bool = field(default=False, init=False)
    delay: float = field(default=0.5, init=False)

    def start(self, environment: Mapping[str, str]) -> None:
        self.started_at, self.restart_at = time.monotonic(), None
        self.process = subprocess.Popen(
            [*_DIE_WITH_PARENT, *self.command],
            cwd=self.folder,
            env={**environment, **self.variables, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # So that Ctrl-C reaches only the supervisor, and a group holds the whole service.
        )
        self.relay = threading.Thread(target=self._relay, args=[self.process], daemon=True)
        self.relay.start()

    def _relay(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                text = _COLOURS.sub("", line.rstrip())
                prefix = _DAGSTER_PREFIX.match(text)
                if text and not self.muted and not (prefix and prefix[1] == "DEBUG"):
                    log(self.name, text[prefix.end() :] if prefix else text)

    def signal_group(self, number: int) -> None:
        if self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)

    def tend(self, environment: Mapping[str, str]) -> None:
        if self.restart_at and time.monotonic() >= self.restart_at:
            self.start(environment)
        if self.process is None or (status := self.process.poll()) is None:
            return
        self.signal_group(signal.SIGKILL)
        self.relay.join(1)
        self.process = None
        if status == NEEDS_A_PERSON:
            log("lumen", f"{self.name} has stopped and needs you; see its message above. The rest keeps running.")
            return
        steady = time.monotonic() - self.started_at > _MAX_RESTART_DELAY_SECS
        self.delay = 1 if steady else min(2 * self.delay, _MAX_RESTART_DELAY_SECS)
        self.restart_at = time.monotonic() + self.delay
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        log("lumen", f"{self.name} {ending}; starting it again in {self.delay:g} s")


class StopRequestedError(BaseException):
    """Ctrl-C, SIGTERM or a closed terminal."""


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._environment = child_environment(settings)
        self._services: list[Service] = []
        self._stopping = False

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="lumen-"))  # Private, and short enough for a socket's path.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._request_stop)
        return self

    def _request_stop(self, *_: object) -> None:
        self._stopping = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        log("lumen", "Stopping")
        running = [service for service in self._services if service.process]
        for service in running:
            service.muted = True  # Each would report the others' going as a failure.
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
        while not condition():
            for service in self._services:
                service.tend(self._environment)
            time.sleep(0.1)
            if self._stopping:
                raise StopRequestedError

    def run_once(self, service: Service) -> None:
        """Runs a command to its end, which must be a success."""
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
