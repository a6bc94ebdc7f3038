"""Dumps a latest table, such as `tokens` or `balances`, or a view, as one Parquet file that each run replaces."""

import msgspec
from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.formats.manifests import SignedManifest, latest_path, manifest_path
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.pipeline.export import parquet
from lumen_etl.pipeline.export.dumps import SESSION_SETTINGS, ranges_of
from lumen_etl.store.access import server_keys
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection, Database, Lock, scalar
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.view_declarations import declared_with_views
from lumen_etl.store.schema.view_queries import QUERY_ERRORS, view_error
from lumen_etl.store.schema.view_specs import ViewSpec

_PAGES_PER_GROUP = 2_000


def dump_latest_table(database: Database, settings: Settings, table: str) -> int:
    """Writes the table, as of one moment, and its signed manifest to DUMP_URL. Returns the number of rows."""
    if not settings.dump_url:
        raise ConfigError("say where dumps go, with --out or DUMP_URL")
    objects = ObjectStore(settings.dump_url, signed=True, noun="dump folder", create=True)
    with database.connect() as connection:
        connection.execute(SESSION_SETTINGS)
        connection.execute("select pg_advisory_lock(%s, hashtext(%s))", [Lock.DUMP.value, table])
        signer = server_keys.signer(connection, settings)
        connection.execute("begin isolation level repeatable read")
        spec, source = declared_with_views(connection)[table], physical(table)
        coverage = TableStatus.read(connection, spec).coverage
        if isinstance(spec, ViewSpec):
            source = _copy_of_view(connection, spec)
        count_pages = "select pg_relation_size(%s::regclass) / current_setting('block_size')::int"
        pages = scalar(connection, count_pages, [source.as_string(connection)])
        # A latest table has no index by ledger, so it is read in the order of its pages.
        conditions = (
            sql.SQL("ctid >= {}::tid and ctid < {}::tid").format(f"({page},0)", f"({page + _PAGES_PER_GROUP},0)")
            for page in range(0, pages + 1, _PAGES_PER_GROUP)
        )
        groups = (
            parquet.read_stored(connection, spec, condition, with_numbers=True, table=source)
            for condition in conditions
        )
        ledgers = coverage.stored_for_any
        file = parquet.write_file(objects, latest_path(table), next(iter(ledgers.hull), Span(0, 0)), groups)
        connection.execute("commit")
        assert database.network
        ranges = list(ranges_of(coverage, ledgers, spec.code_version))
        body = msgspec.json.encode(parquet.manifest_of(spec, database.network, [file], ranges, "number"))
        envelope = SignedManifest(msgspec.Raw(body), signer.sign("manifest", table, body))
        objects.put(manifest_path(table), msgspec.json.encode(envelope))
    return file.rows


def _copy_of_view(connection: Connection, spec: ViewSpec) -> sql.Identifier:
    """Runs a view's query once into a temporary table, which can be read in parts, and returns that table's name."""
    try:
        connection.execute(
            sql.SQL("create temporary table dumped on commit drop as table {}").format(physical(spec.name))
        )
    except QUERY_ERRORS as error:
        raise PluginError(spec.error) if spec.error else view_error(spec, error) from error
    return sql.Identifier("pg_temp", "dumped")
