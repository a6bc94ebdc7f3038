"""Dumps a latest table, such as `tokens` or `balances`, as one Parquet file that each run replaces."""

import msgspec
from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.formats.manifests import SignedManifest, latest_path, manifest_path
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.pipeline.export import parquet
from lumen_etl.pipeline.export.dumps import SESSION_SETTINGS, ranges_of
from lumen_etl.store.access import server_keys
from lumen_etl.store.coverage.records import coverage_of
from lumen_etl.store.postgres.database import Database, Lock, scalar
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables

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
        connection.execute("begin isolation level repeatable read read only")
        spec = declared_tables(connection)[table]
        coverage = coverage_of(connection, spec)
        count_pages = "select pg_relation_size(%s::regclass) / current_setting('block_size')::int"
        pages = scalar(connection, count_pages, [physical(table).as_string(connection)])
        # A latest table has no index by ledger, so it is read in the order of its pages.
        conditions = (
            sql.SQL("ctid >= {}::tid and ctid < {}::tid").format(f"({page},0)", f"({page + _PAGES_PER_GROUP},0)")
            for page in range(0, pages + 1, _PAGES_PER_GROUP)
        )
        groups = (parquet.read_stored(connection, spec, condition, with_numbers=True) for condition in conditions)
        ledgers = coverage.stored_for_any
        file = parquet.write_file(objects, latest_path(table), next(iter(ledgers.hull), Span(0, 0)), groups)
        connection.execute("commit")
        assert database.network
        ranges = list(ranges_of(coverage, ledgers, spec.code_version))
        body = msgspec.json.encode(parquet.manifest_of(spec, database.network, [file], ranges, "number"))
        envelope = SignedManifest(msgspec.Raw(body), signer.sign("manifest", table, body))
        objects.put(manifest_path(table), msgspec.json.encode(envelope))
    return file.rows
