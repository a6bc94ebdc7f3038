"""Implements `worker`, which executes the backfill runs that are queued in the database."""

import logging
import os
import socket

from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration.home import dagster_home, require_celery
from lumen_etl.orchestration.process import process_database, use_settings
from lumen_etl.orchestration.storage import open_instance
from lumen_etl.pipeline.plugins.installation import load_installation

_log = logging.getLogger(__name__)


def run_worker(settings: Settings) -> None:
    require_celery()
    from lumen_etl.orchestration.workers import work

    name = f"{os.getpid()}@{socket.gethostname()}"
    load_installation(settings.plugins_dir).log_problems()
    use_settings(settings)
    if process_database().network is None:
        raise ConfigError("the database has no network yet: give --network, --rpc or --lake")
    os.environ["DAGSTER_HOME"] = str(dagster_home(settings))
    os.nice(10)  # A follower or API on this machine gets the CPU first.
    with open_instance(settings) as instance:
        _log.info("Worker %s is waiting for runs", name)
        work(instance, name)
