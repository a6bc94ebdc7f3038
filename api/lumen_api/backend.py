"""Gathers the services that all of a worker's requests share. Each service has its own module."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, cast

from flask import current_app

from lumen_api.access.server_keys import ServerKeys
from lumen_api.commits import CommitWatcher
from lumen_api.database_access import DatabaseAccess
from lumen_api.extensions import Extensions
from lumen_api.outbound import OutboundLimit, RpcGateway
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.plugins.catalog import Catalog


@dataclass(frozen=True, eq=False)
class Backend:
    """The services that routes and MCP tools work with. They are built once, when the worker starts."""

    settings: Settings
    catalog: Catalog
    """The tables and transforms of the installed plugins."""
    db: DatabaseAccess
    commits: CommitWatcher
    keys: ServerKeys
    outbound: OutboundLimit
    rpc: RpcGateway

    @classmethod
    def build(
        cls, settings: Settings, db: DatabaseAccess, catalog: Catalog, admit_to_rpc: Callable[[], None] = lambda: None
    ) -> Self:
        """Builds the other services around `db`. `admit_to_rpc` raises if the current caller may not use RPC."""
        outbound = OutboundLimit()
        rpc = RpcGateway(settings, db, outbound, admit_to_rpc)
        return cls(settings, catalog, db, CommitWatcher(db.database), ServerKeys(settings, db), outbound, rpc)

    def with_plugins(self, catalog: Catalog, extensions: Extensions) -> Self:
        """Returns a backend with these plugins' tables and API extensions, which shares this one's other services."""
        return replace(self, catalog=catalog, db=self.db.with_extensions(extensions))

    def close(self) -> None:
        """Ends the open streams and closes every connection to the database."""
        self.commits.close()
        self.db.close()


def backend() -> Backend:
    """Returns the backend of the Flask application that is handling the current request."""
    return cast(Backend, current_app.extensions["lumen"])
