"""Implements `serve`, `dispatch` and `mcp`, the commands that run a part of `lumen_api`."""

import logging
from contextlib import closing

from lumen_etl.cli.ports import local_url, require_free
from lumen_etl.config.settings import Settings
from lumen_etl.store.postgres.database import open_database

_log = logging.getLogger(__name__)


def run_server(settings: Settings) -> None:
    from lumen_api.server import serve

    require_free(settings.api_bind_addr, "the API", "API_BIND_ADDR")
    with open_database(settings) as database:
        _log.info("Serving %s at %s", database.network or "an empty database", local_url(settings.api_bind_addr))
        serve(settings, database)


def run_dispatcher(settings: Settings) -> None:
    from lumen_api.database_access import DatabaseAccess
    from lumen_api.extensions import Extensions
    from lumen_api.webhooks import dispatcher
    from lumen_etl.pipeline.plugins.installation import load_installation

    extensions = Extensions.load(load_installation(settings.plugins_dir).plugins)  # Filters can use plugins' aliases.
    with open_database(settings) as database, closing(DatabaseAccess.open(database, extensions)) as db:
        _log.info("Sending the webhooks of %s", database.network or "an empty database")
        dispatcher.run(settings, db)


def run_mcp(settings: Settings) -> None:
    from lumen_api.backend import Backend
    from lumen_api.database_access import DatabaseAccess
    from lumen_api.extensions import Extensions
    from lumen_api.mcp import serve_mcp
    from lumen_etl.pipeline.plugins.installation import load_installation

    installation = load_installation(settings.plugins_dir)
    extensions = Extensions.load(installation.plugins)
    with open_database(settings, only_reads=True) as database, closing(DatabaseAccess.open(database, extensions)) as db:
        serve_mcp(Backend.build(settings, db, installation.catalog))
