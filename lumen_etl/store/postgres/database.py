"""Opens and migrates the database of one Stellar network, and defines its connections and advisory locks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import LAST_LEDGER, Span
from lumen_etl.config.settings import DEFAULT_PARTITION_LEDGERS, Settings
from lumen_etl.errors import ChainError, ConfigError, StoreError
from lumen_etl.store.migrations import migrate
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.schema.replication import add_missing_replica_identities
from lumen_etl.store.schema.views import move_views

Connection = psycopg.Connection[tuple[Any, ...]]

MAX_SEGMENT_LEDGERS = 10_000
_OLDEST_SERVER = 150000
_KEEPALIVE: dict[str, Any] = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}


class Lock(IntEnum):
    """The first key of each advisory lock. `store.publishing` gives their order, and alone takes PUBLISH."""

    SCHEMA = 0x4C554D01
    SEGMENT = 0x4C554D02
    PUBLISH = 0x4C554D03
    BACKFILL = 0x4C554D04
    FOLLOWER = 0x4C554D05
    RUN_PROCESS = 0x4C554D06
    WEBHOOK_QUEUE = 0x4C554D07
    DUMP = 0x4C554D08
    DEV = 0x4C554D09
    OUTAGE = 0x4C554D10
    MERGE = 0x4C554D20
    LATEST_ROWS = 0x4C554D21
    INDEX_BUILD = 0x4C554D22
    DIRECTORY = 0x4C554D23
    SNAPSHOT = 0x4C554D30


@dataclass(frozen=True)
class Database:
    """The address and fixed properties of a migrated database. It holds no connection; `connect` makes one."""

    url: str = field(repr=False)
    network: Network | None
    """None until the database has been given a network."""
    partition_ledgers: int
    """The number of ledgers in a Dagster partition, which is fixed together with the network."""
    cluster: Cluster | None = None
    """The private server, if this database is in it."""

    @property
    def segment_ledgers(self) -> int:
        """The number of ledgers in a segment, which is a PostgreSQL partition of an append table.

        The cap bounds what one write holds in memory and can lose in a crash.
        """
        return min(self.partition_ledgers, MAX_SEGMENT_LEDGERS)

    def segment_of(self, ledger: int) -> Span:
        """Returns the span of the segment that contains the ledger."""
        first = ledger - ledger % self.segment_ledgers
        return Span(first, min(first + self.segment_ledgers - 1, LAST_LEDGER))

    def connect(self) -> Connection:
        """Returns a new connection, first starting the private server again if it has died."""
        try:
            return connect(self.url)
        except StoreError:
            if self.cluster is None:
                raise
            self.cluster.ensure_running()
            return connect(self.url)


def connect(url: str) -> Connection:
    """Returns a new connection in autocommit mode. Raises ConfigError or StoreError if that fails."""
    try:
        return psycopg.connect(url, autocommit=True, connect_timeout=10, application_name="lumen-etl", **_KEEPALIVE)
    except psycopg.ProgrammingError:
        # libpq's own message would quote the URL, password and all.
        raise ConfigError("DATABASE_URL is malformed; it looks like postgresql://user:password@host:5432/db") from None
    except psycopg.OperationalError as error:
        raise StoreError(f"cannot reach PostgreSQL: {error}") from error


def scalar(connection: Connection, query: str | sql.Composed, parameters: Any = None) -> Any:
    """Runs a query and returns the first column of its first row, or None if it has no rows."""
    row = connection.execute(query, parameters).fetchone()
    return row[0] if row else None


def lock_for_transaction(connection: Connection, lock: Lock) -> None:
    """Waits for an advisory lock, and holds it until the transaction ends."""
    connection.execute("select pg_advisory_xact_lock(%s, 0)", [lock.value])


def lock_holders(connection: Connection, lock: Lock) -> set[int]:
    """Returns the second key of each advisory lock that a session holds with `lock` as its first key."""
    rows = connection.execute(
        """select objid::int8 from pg_locks where locktype = 'advisory' and granted and classid = %s::oid
           and database = (select oid from pg_database where datname = current_database())""",
        [lock.value],
    )
    return {key for (key,) in rows}


@contextmanager
def open_database(
    settings: Settings, network: Network | None = None, *, only_reads: bool = False
) -> Iterator[Database]:
    """Checks and migrates the database, and keeps the private server running if that is where it is.

    `network` is that of the source about to be read, if any. A database keeps the first network that it is given.
    `only_reads` allows a read replica, and leaves the views in the schema where they are.
    """
    network = network or settings.chosen_network
    with ExitStack() as stack:
        url, cluster = settings.database_url, None
        if url is None:
            cluster = Cluster(settings.lumen_home)
            stack.enter_context(cluster.running())
            network = _remember_network(cluster.folder / "network", network)
            url = _ensure_private_database(cluster, network or Network.named("mainnet"))
        with connect(url) as connection:
            _check_server(connection)
            _check_pooler(connection, url)
            if not only_reads and scalar(connection, "select pg_is_in_recovery()"):
                raise StoreError("the server of DATABASE_URL is a read replica, and this command needs the primary")
            migrate(connection, url, Lock.SCHEMA)
            network, partition_ledgers = _bind_identity(connection, network, settings.partition_ledgers)
            add_missing_replica_identities(connection)
            if settings.database_schema and not only_reads:
                move_views(connection, settings.database_schema)
        yield Database(url, network, partition_ledgers, cluster)


def _remember_network(record: Path, network: Network | None) -> Network | None:
    """Saves `network` in the file `record` and returns it. Given None, it returns the network last saved."""
    if network is None:
        return Network(record.read_text(encoding="utf-8")) if record.exists() else None
    draft = record.with_suffix(f".{os.getpid()}")
    draft.write_text(network.passphrase, encoding="utf-8")
    draft.replace(record)
    return network


def _ensure_private_database(cluster: Cluster, network: Network) -> str:
    """Creates the network's database on the private server if it is missing, and returns its URL."""
    name = f"custom_{network.id.hex()[:12]}" if network.name == "custom" else network.name
    duplicate = (psycopg.errors.DuplicateDatabase, psycopg.errors.UniqueViolation)
    with connect(cluster.url("postgres")) as connection, suppress(*duplicate):
        if not scalar(connection, "select true from pg_database where datname = %s", [name]):
            connection.execute(sql.SQL("create database {}").format(sql.Identifier(name)))
    return cluster.url(name)


def _check_server(connection: Connection) -> None:
    """Raises StoreError if PostgreSQL is too old, or the database is not in UTF-8."""
    if connection.info.server_version < _OLDEST_SERVER:
        raise StoreError(f"PostgreSQL 15 or later is needed, and this is {connection.info.server_version // 10000}")
    if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
        raise StoreError(f"the database's encoding is {encoding}; contracts' text needs one created with UTF8")


def _check_pooler(connection: Connection, url: str) -> None:
    """Raises ConfigError if a pooler lends one session to several clients, which would defeat writers' locks."""
    query = "select pg_backend_pid(), pg_postmaster_start_time()"
    session = connection.execute(query).fetchall()[0]
    if session[0] == connection.info.backend_pid:  # A pooler makes up the process id that it gives its client.
        return
    with connect(url) as other:
        if other.execute(query).fetchone() == session or connection.execute(query).fetchone() != session:
            raise ConfigError(
                "DATABASE_URL leads to a pooler that shares sessions between clients; "
                "connect directly, or set pool_mode = session for this database"
            )


def identity(connection: Connection) -> tuple[Network, int] | None:
    """Returns the database's network and partition size, or None if no writer has fixed them yet."""
    row = connection.execute("select network_passphrase, partition_ledgers from lumen.identity").fetchone()
    return (Network(row[0]), row[1]) if row else None


def _bind_identity(
    connection: Connection, network: Network | None, partition_ledgers: int | None
) -> tuple[Network | None, int]:
    """Fixes the database's network and partition size if it has none and `network` is given, and returns them.

    Raises ChainError or ConfigError if the database already has others than those given.
    """
    size = partition_ledgers or DEFAULT_PARTITION_LEDGERS
    if network and not identity(connection):
        connection.execute(
            "insert into lumen.identity values (%s, %s) on conflict do nothing", [network.passphrase, size]
        )
    bound, size = identity(connection) or (None, size)
    if network and network != bound:
        raise ChainError(f"this database holds {bound}, not {network}; use another DATABASE_URL")
    if partition_ledgers and partition_ledgers != size:
        raise ConfigError(f"PARTITION_LEDGERS is fixed at {size} in this database; unset it, or use a new database")
    return bound, size
