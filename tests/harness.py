"""Drives the product against a database of the test's own."""

import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager

from psycopg.rows import dict_row

from lumen_etl.pipeline.catalog import Catalog, load_catalog
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.ranges import Span
from lumen_etl.settings import Settings
from lumen_etl.sources.choice import Sources
from lumen_etl.store.database import connect, open_database
from lumen_etl.store.gaps import record_wanted
from lumen_etl.store.scope import Scope
from lumen_etl.store.status import standings
from lumen_etl.testing import Chain
from lumen_etl.testing.economy import simulated_transactions

COMMAND = [sys.executable, "-m", "lumen_etl"]


def simulated_chain(ledgers, **options):
    chain = Chain(**options)
    for _ in range(ledgers):
        chain.close(*simulated_transactions(chain.latest + 1))
    return chain


def wait_until(condition, seconds=60, pause=0.03):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return result


class Site:
    """A database, a working folder and settings."""

    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        self.options = {"database_url": url, "lumen_home": folder / "home", "partition_ledgers": 20}
        self.catalog = load_catalog()

    def install(self, *tables):
        self.catalog = Catalog(tables)

    def settings(self, **options):
        return Settings(_env_file=None, **self.options | options)

    @contextmanager
    def pipeline(self, **options):
        settings = self.settings(**options)
        sources = Sources(settings)
        network = sources.network if settings.lake_url or settings.rpc_url else None
        with open_database(settings, network) as db, closing(Pipeline(settings, db, self.catalog, sources)) as pipeline:
            yield pipeline

    def load(self, lake, first, last, *, contracts=(), force=False, tables=None, **options):
        with self.pipeline(lake_url=str(lake) if lake else None, contract_ids=contracts, **options) as pipeline:
            return self.run(pipeline, first, last, contracts, force, tables)

    def run(self, pipeline, first, last, contracts=(), force=False, tables=None):
        scope, with_state = Scope(Span(first, last), frozenset(contracts)), True
        tables = frozenset(tables or ["events", *self.catalog.appends])
        if "events" in tables:
            with_state = pipeline.sources.gives_state
            record_wanted(pipeline.connection, scope, with_state=with_state)
        return pipeline.run(Job(scope, tables, with_state, force))

    def query(self, statement, *parameters):
        with connect(self.url) as connection:
            cursor = connection.cursor(row_factory=dict_row).execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def value(self, statement, *parameters):
        return next(iter(self.query(statement, *parameters)[0].values()))

    def rows(self, table, *without):
        rows = self.query(f"select * from {table} order by ledger, position, 1, 2")
        return [{k: v for k, v in row.items() if k not in ("created_at", "position", *without)} for row in rows]

    def standing(self, table):
        with connect(self.url) as connection:
            return next(standing for standing in standings(connection) if standing.spec.name == table)

    def dump(self):
        """All that must not depend on how the ledgers were loaded."""
        names = [row["name"] for row in self.query("select name from lumen.tables where declaration['public']::bool")]
        tables = {name: sorted(self.rows(name), key=repr) for name in names}
        summaries = "select * from lumen.summaries where table_name not like '%context' order by 1, 2, 3"
        return tables | {
            "summaries": self.query(summaries),
            "contracts": self.query("select * from lumen.contracts order by 1"),
            "total": self.value("select events_stored from lumen.progress"),
        }

    def environment(self, **variables):
        own = {name.upper(): str(value) for name, value in (self.options | variables).items()}
        return os.environ | own

    def command(self, *arguments, status=0, **variables):
        result = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment(**variables),
            capture_output=True,
            text=True,
            timeout=180,
        )
        output = result.stdout + result.stderr
        assert result.returncode == status, output
        assert "Traceback" not in output, output
        return output

    @contextmanager
    def background(self, *arguments, **variables):
        """The process, with `.log()` giving its output so far."""
        path = self.folder / f"{arguments[0]}-{time.monotonic_ns()}.log"
        with path.open("w") as log:
            command, environment = [*COMMAND, *map(str, arguments)], self.environment(**variables)
            process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        process.log = path.read_text
        try:
            yield process
        finally:
            process.terminate()
            process.wait(60)
            print(process.log())
