"""Runs a command in a process of its own, forked so that it starts in milliseconds and not in seconds."""

import multiprocessing
import os
import signal
import subprocess
from contextlib import suppress

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def _enter(*arguments):
    from tests.support import preloaded

    preloaded.enter(*arguments)


class Forked:
    """As much of Popen as the tests use. `target` takes the place of the command line."""

    def __init__(self, arguments, environment, folder, log, target=None):
        log.touch()
        self._process = _CONTEXT.Process(target=_enter, args=(target, arguments, dict(environment), folder, log))
        self._process.start()
        self.pid, self._arguments = self._process.pid, arguments

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
