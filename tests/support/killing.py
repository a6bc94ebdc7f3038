"""Runs a command that is killed, as by `kill -9`, at a chosen step of its work."""

import os
import pkgutil
import signal
import time
from functools import partial

from tests.support.forks import Forked


def run_until_killed(site, step, *arguments):
    """Runs a command until the function that `step` names, as `module:Class.method`, first returns."""
    log = site.folder / f"killed-{time.monotonic_ns()}.log"
    process = Forked(list(map(str, arguments)), site.environment(), site.folder, log, partial(_run, step))
    try:
        assert process.wait(180) == -signal.SIGKILL, f"{step} was not reached: {log.read_text()}"
    finally:
        process.kill()


def _run(step, arguments):
    from tests.support.preloaded import lumen_etl_command

    original = pkgutil.resolve_name(step)

    def die_afterwards(*args, **kwargs):
        original(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    owner, _, name = step.replace(":", ".").rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, die_afterwards)
    lumen_etl_command(arguments)
