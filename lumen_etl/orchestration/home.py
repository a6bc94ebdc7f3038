"""Writes the DAGSTER_HOME folder that the commands use, with a dagster.yaml that suits the settings."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError

WORKER_START_SECS = 900  # A run fails if no worker has started it after this long.
_WORKER_RETRIES = 3


def require_celery() -> None:
    if not find_spec("dagster_celery"):
        raise ConfigError("workers need the `celery` extra: in the project's folder, run `pip install '.[celery]'`")


def dagster_home(settings: Settings) -> Path:
    """Writes dagster.yaml to a folder under LUMEN_HOME, and returns that folder."""
    config = msgspec.yaml.decode(Path(__file__).with_name("dagster.yaml").read_bytes())
    if settings.worker_runs:
        config |= _worker_config(settings.worker_runs)
    # Commands with different WORKER_RUNS may share a LUMEN_HOME, so each value has its own folder.
    home = settings.lumen_home / (f"dagster-{settings.worker_runs}" if settings.worker_runs else "dagster")
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = home / f"dagster.yaml.{os.getpid()}"  # Another command may be reading the file.
    draft.write_bytes(msgspec.yaml.encode(config))
    draft.replace(home / "dagster.yaml")
    return home


def _worker_config(runs: int) -> dict[str, Any]:
    """Returns the part of dagster.yaml that sends runs to workers, `runs` at a time, and retries lost ones."""
    require_celery()
    return {
        "run_launcher": {"module": "lumen_etl.orchestration.workers", "class": "WorkerLauncher"},
        "concurrency": {"runs": {"max_concurrent_runs": runs}},
        "run_monitoring": {"enabled": True, "start_timeout_seconds": WORKER_START_SECS},
        "run_retries": {"enabled": True, "max_retries": _WORKER_RETRIES, "retry_on_asset_or_op_failure": False},
    }
