"""Defines the table spec of a *plugin view*, which is a table that a plugin declares as a SQL query over other tables.

These table specs are kept in `lumen.views`, apart from those in `lumen.tables`, so that code which writes, merges,
prunes or verifies stored rows never meets one. Readers treat a plugin view as a latest table: both are paged by key.
"""

import hashlib
from dataclasses import dataclass, field

import msgspec

from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import TableSpec


@dataclass(frozen=True)
class ViewSpec(TableSpec):
    """The description of a plugin view. Its `latest_of` is the append table behind the first of its `sources`."""

    query: str = ""
    sources: tuple[str, ...] = ()
    """The names of the tables and plugin views that the query reads."""
    error: str = field(default="", compare=False)
    """Why the query could not be applied to the sources as they are now. It is empty if the view works."""

    @property
    def code_version(self) -> str:
        """The view's version, with a digest of its query. An edit needs no new version, since no row is stored."""
        return f"{self.version}-{hashlib.sha256(self.query.encode()).hexdigest()[:6]}"


def declared_views(connection: Connection) -> dict[str, ViewSpec]:
    """Returns the table specs of the database's plugin views, by name."""
    rows = connection.execute("select name, declaration from lumen.views order by name")
    return {name: msgspec.convert(declaration, ViewSpec) for name, declaration in rows}


def read_sources(connection: Connection, spec: ViewSpec) -> list[TableSpec]:
    """Returns the database's table specs of the view's sources. One that the database lacks is left out."""
    query = """select declaration, false from lumen.tables where name = any(%(names)s)
               union all select declaration, true from lumen.views where name = any(%(names)s)"""
    rows = connection.execute(query, {"names": list(spec.sources)})
    return [msgspec.convert(declaration, ViewSpec if is_view else TableSpec) for declaration, is_view in rows]


def store_view(connection: Connection, spec: ViewSpec) -> None:
    """Saves a plugin view's table spec. Call it under the schema lock, in a transaction that publishes."""
    connection.execute(
        "insert into lumen.views values (%s, %s) on conflict (name) do update set declaration = excluded.declaration",
        [spec.name, msgspec.json.encode(spec).decode()],
    )
