"""Makes the tests' databases by copying templates, which is far quicker than migrating and declaring each one."""

import os
import shutil
import tempfile
import uuid
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import msgspec

from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.schema.declarations import declare_tables

MIGRATED = "migrated"
_MEMORY_DISK = Path("/dev/shm")
_MEMORY_NEEDED = 6 << 30  # Each process of xdist has its own server.


@contextmanager
def scratch_server(fallback_folder, **settings):
    """Runs a PostgreSQL server whose data need not last. Its files are kept in memory if there is room."""
    has_room = os.access(_MEMORY_DISK, os.W_OK) and shutil.disk_usage(_MEMORY_DISK).free > _MEMORY_NEEDED
    in_memory = tempfile.TemporaryDirectory(prefix="lumen-tests-", dir=_MEMORY_DISK) if has_room else None
    with in_memory or nullcontext(fallback_folder) as folder:
        server = Cluster(
            Path(folder),
            shared_buffers="128MB",
            max_locks_per_transaction=64,
            max_connections=200,
            max_wal_size="256MB",
            fsync="off",
            full_page_writes="off",
            backend_flush_after=0,
            checkpoint_flush_after=0,
            autovacuum="off",  # It would visit every database once a minute, and analyze each new one's catalog.
            **settings,
        )
        with server.running():
            yield server


class Databases:
    """Creates and drops the databases of one server."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._requests = Counter()
        self._declared_templates = {}

    def create(self, name, template, specs=()):
        """Copies a template. `specs` are tables that the caller is about to declare, which the copy may then have."""
        if specs and template == MIGRATED:
            template = self._template_with(specs)
        with connect(self._cluster.url("postgres")) as connection:
            connection.execute(f"create database {name} template {template} strategy file_copy")

    def drop(self, name):
        with connect(self._cluster.url("postgres")) as connection:
            connection.execute(f"drop database if exists {name} with (force)")

    def _template_with(self, specs):
        """Returns the name of a template with these tables, or the plain one unless they were asked for before."""
        key = msgspec.json.encode(specs)
        self._requests[key] += 1
        if self._requests[key] == 2:
            self.create(name := f"declared_{uuid.uuid4().hex}", MIGRATED)
            with connect(self._cluster.url(name)) as connection:
                if not declare_tables(connection, specs):
                    self._declared_templates[key] = name
        return self._declared_templates.get(key, MIGRATED)
