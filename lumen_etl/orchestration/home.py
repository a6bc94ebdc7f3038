"""The DAGSTER_HOME that the commands use."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError

WORKER_START_SECS = 900  # A run that no worker has started by then is taken for lost.
WORKER_RETRIES = 3


def require_celery() -> None:
    if not find_spec("dagster_celery"):
        raise ConfigError("workers need the `celery` extra: in the project's folder, run `pip install '.[celery]'`")


def dagster_home(settings: Settings) -> Path:
    config = msgspec.yaml.decode(Path(__file__).with_name("dagster.yaml").read_bytes())
    # Commands with different settings may share a LUMEN_HOME.
    home = settings.lumen_home / (f"dagster-{settings.worker_runs}" if settings.worker_runs else "dagster")
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = home / f"dagster.yaml.{os.getpid()}"  # Another command may be reading the file.
    draft.write_bytes(
        msgspec.yaml.encode(config | (_for_workers(settings.worker_runs) if settings.worker_runs else {}))
    )
    draft.replace(home / "dagster.yaml")
    return home


def _for_workers(runs: int) -> dict[str, Any]:
    require_celery()
    return {
        "run_launcher": {"module": "lumen_etl.orchestration.workers", "class": "WorkerLauncher"},
        "concurrency": {"runs": {"max_concurrent_runs": runs}},
        "run_monitoring": {"enabled": True, "start_timeout_seconds": WORKER_START_SECS},
        "run_retries": {"enabled": True, "max_retries": WORKER_RETRIES, "retry_on_asset_or_op_failure": False},
    }
