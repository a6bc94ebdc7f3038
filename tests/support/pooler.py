"""A real PgBouncer in front of a test's PostgreSQL."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from lumen_etl.cli.ports import unused_address
from lumen_etl.errors import StoreError
from lumen_etl.store.postgres.cluster import without_root
from lumen_etl.store.postgres.database import connect
from tests.support.harness import wait_until

# Idle connections are closed soon, because each test has a database, and so a pool, of its own.
CONFIG = """
[databases]
* = host=127.0.0.1 port={server_port}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users.txt
pool_mode = {mode}
default_pool_size = 100
max_client_conn = 200
server_idle_timeout = 2
"""


@contextmanager
def pgbouncer(cluster, folder, mode="session"):
    """Yields a function from a database's name to its URL through the pooler."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("there is no pgbouncer on PATH")
    server, port = urlsplit(cluster.url("postgres")), unused_address().rpartition(":")[2]
    (folder / "users.txt").write_text(f'"{server.username}" "{server.password}"\n')
    (folder / "pgbouncer.ini").write_text(CONFIG.format(server_port=server.port, port=port, mode=mode))

    def url(database):
        return cluster.url(database).replace(f":{server.port}/", f":{port}/")

    def is_listening():
        assert process.poll() is None, (folder / "pgbouncer.log").read_text()
        try:
            connect(url("postgres")).close()
        except StoreError:
            return False
        return True

    with (folder / "pgbouncer.log").open("w") as log:
        process = subprocess.Popen([*without_root(), program, "pgbouncer.ini"], cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(is_listening)
        yield url
    finally:
        process.kill()
        process.wait()
