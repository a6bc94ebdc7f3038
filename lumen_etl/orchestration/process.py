"""The settings and the database of this process, for the objects that Dagster constructs itself.

Dagster builds its storage, its run launcher and the definitions from a module's name, so nothing can be passed to
them. A command calls `use_settings` first. A process that Dagster started loads the settings here, once.
"""

import atexit
from contextlib import ExitStack
from functools import cache

from lumen_etl.config.settings import Settings, load_settings
from lumen_etl.store.postgres.database import Database, open_database

_settings: Settings | None = None


def use_settings(settings: Settings) -> None:
    global _settings
    if settings != _settings:
        _settings = settings
        process_database.cache_clear()


def process_settings() -> Settings:
    global _settings
    _settings = _settings or load_settings()
    return _settings


@cache
def process_database() -> Database:
    """Opens the database until the process ends, which keeps the private server running for that long."""
    settings, stack = process_settings(), ExitStack()
    atexit.register(stack.close)
    network = None
    if not settings.network and settings.names_a_source:
        from lumen_etl.sources.choice import Sources  # It imports Numba, which the web server and daemon do not need.

        network = Sources(settings).network
    return stack.enter_context(open_database(settings, network))
