"""Drives the product against a database of the test's own."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager

import httpx
import pytest
from playwright.sync_api import sync_playwright
from psycopg.rows import dict_row
from werkzeug.serving import make_server
from werkzeug.wrappers import Request

from lumen_api.app import create_app
from lumen_etl.chain.ranges import Span
from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.plugins.catalog import Catalog, load_catalog
from lumen_etl.pipeline.table_choice import job_for
from lumen_etl.sources.choice import Sources
from lumen_etl.store.access import api_keys
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import read_table_statuses
from lumen_etl.store.postgres.database import open_database
from lumen_etl.testing import Chain, contract
from lumen_etl.testing.economy import simulated_transactions
from tests.support.connections import borrowed_connection, reusing_connections
from tests.support.forks import Forked

MARKUP = contract("markup")
COMMAND = [sys.executable, "-m", "lumen_etl"]
_CHROMIUM_OPTIONS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--no-proxy-server",
    "--disable-gpu",  # Emulating one is slower than drawing without it.
    "--disable-software-rasterizer",
]


def simulated_chain(ledgers, **options):
    chain = Chain(**options)
    for _ in range(ledgers):
        chain.close(*simulated_transactions(chain.latest + 1))
    return chain


@reusing_connections()
def wait_until(condition, seconds=60, pause=0.03):
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"still waiting after {seconds} s"
        # A long wait polls less often, to leave the cores to what it is waiting for.
        time.sleep(max(pause, min(waited / 20, 0.25)) if pause >= 0.03 else pause)
    return result


def walk(api, path, rows="data", **params):
    found, cursor = [], ""
    while cursor is not None:
        page = api.get(path, params={"limit": 7, "after": cursor, **params}).raise_for_status().json()
        assert page["has_more"] == (page["next_cursor"] is not None)
        found, cursor = found + page[rows], page["next_cursor"]
    return found


@contextmanager
def serving(app, address="127.0.0.1:0"):
    """The URL of a WSGI application, on loopback."""
    server = make_server("127.0.0.1", int(address.rpartition(":")[2]), app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()


def http_server(answer):
    """`answer` takes a request and returns a response."""
    return serving(Request.application(answer))


@contextmanager
def browser():
    """Yields a page that can reach only this machine. Its profile is on disk, so it compiles each script only once."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        sync_playwright() as playwright,
        playwright.chromium.launch_persistent_context(
            profile,
            executable_path=chromium,
            args=_CHROMIUM_OPTIONS,
            viewport={"width": 1400, "height": 800},
            reduced_motion="reduce",
        ) as context,
    ):
        yield context.pages[0]


def failure(response):
    return response.status_code, response.json()["code"]


class Site:
    """A database, a working folder and settings.

    If the database does not exist yet, `create` makes it. It is called at the first use, with the table specs that
    this use is going to declare.
    """

    def __init__(self, url, folder, create=None):
        self._url, self.folder, self._create = url, folder, create
        self._creation_lock = threading.Lock()
        self.options = {"database_url": url, "lumen_home": folder / "home", "partition_ledgers": 20}
        self.catalog = load_catalog()
        self.python = None
        """Another installation to run commands from."""

    def create_database(self, specs=()):
        with self._creation_lock:
            if self._create:
                self._create(specs)
                self._create = None

    @property
    def url(self):
        self.create_database()
        return self._url

    @url.setter
    def url(self, url):
        self._url = url

    def install(self, *tables):
        self.catalog = Catalog(tables)

    def settings(self, **options):
        self.create_database()
        return Settings(_env_file=None, **self.options | options)

    @contextmanager
    def pipeline(self, **options):
        settings = self.settings(**options)
        sources = Sources(settings)
        network = sources.network if settings.names_a_source else None
        with open_database(settings, network) as db, closing(Pipeline(settings, db, self.catalog, sources)) as pipeline:
            yield pipeline

    def load(self, lake, first, last, *, contracts=(), force=False, tables=None, **options):
        if self._create and not (settings := Settings(_env_file=None, **self.options | options)).database_schema:
            self.create_database(self.catalog.configured(settings).specs)
        with self.pipeline(lake_url=str(lake) if lake else None, contract_ids=contracts, **options) as pipeline:
            return self.run(pipeline, first, last, contracts, force, tables)

    def run(self, pipeline, first, last, contracts=(), force=False, tables=None):
        scope, with_state = Scope(Span(first, last), frozenset(contracts)), True
        tables = frozenset(tables or ["events", *self.catalog.appends])
        if "events" in tables:
            with_state = pipeline.sources.gives_state
            record_wanted(pipeline.prepare_database(), scope, with_state=with_state)
        return pipeline.run(Job(scope, tables, with_state, force))

    def load_only(self, names, lake, first, last, *, contracts=(), **options):
        """As `backfill --table` does."""
        with self.pipeline(lake_url=str(lake) if lake else None, contract_ids=contracts, **options) as pipeline:
            job = job_for(pipeline.catalog, pipeline.sources, Scope(Span(first, last), frozenset(contracts)), names)
            record_wanted(pipeline.prepare_database(), job.scope, with_state=job.with_state, only=job.chosen)
            assert not pipeline.run(job).problems

    def query(self, statement, *parameters):
        with borrowed_connection(self.url) as connection:
            cursor = connection.cursor(row_factory=dict_row).execute(statement, parameters or None, prepare=False)
            return cursor.fetchall() if cursor.description is not None else None

    def value(self, statement, *parameters):
        return next(iter(self.query(statement, *parameters)[0].values()))

    def rows(self, table, *without):
        rows = self.query(f"select * from {table} order by ledger, position, 1, 2")
        return [{k: v for k, v in row.items() if k not in ("created_at", "position", *without)} for row in rows]

    def table_status(self, table):
        with borrowed_connection(self.url) as connection:
            return next(standing for standing in read_table_statuses(connection) if standing.spec.name == table)

    @reusing_connections()
    def dump(self):
        """All that must not depend on how the ledgers were loaded."""
        names = [row["name"] for row in self.query("select name from lumen.tables where declaration['public']::bool")]
        tables = {name: sorted(self.rows(name), key=repr) for name in names}
        summaries = "select * from lumen.summaries where table_name = any(%s) order by 1, 2, 3"
        return tables | {
            "summaries": self.query(summaries, names),
            "versions": self.query("select contract_id, wasm_hash, seen from lumen.versions order by 1, 3"),
            "contracts": self.query("select * from lumen.contracts order by 1"),
            "total": self.value("select events_stored from lumen.progress"),
        }

    @contextmanager
    def api(self, address="127.0.0.1:0", **options):
        """Over HTTP, from a thread of this process, which starts far sooner than `serve`."""
        settings = self.settings(**options)
        with open_database(settings) as database:
            app = create_app(settings, database, self.catalog)
            with (
                closing(app.extensions["lumen"]),
                serving(app, address) as url,
                httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
            ):
                yield client

    @contextmanager
    def served(self, **variables):
        """By the `serve` command."""
        address = unused_address()
        with (
            self.background("serve", api_bind_addr=address, **variables),
            httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
        ):
            wait_until(lambda: answers(f"http://{address}/livez"))
            yield client

    def new_key(self, **options):
        with open_database(self.settings()) as database, database.connect() as connection:
            return api_keys.create(connection, "test", **{"rate_limit_per_min": 0} | options)[0]

    def learn(self, rpc):
        with self.pipeline(rpc_url=rpc.url) as pipeline:
            return pipeline.interface_fetcher.catch_up()

    def environment(self, **variables):
        self.create_database()
        own = {name.upper(): str(value) for name, value in (self.options | variables).items()}
        return os.environ | own

    def start(self, *arguments, **variables):
        """The process, with `.log()` giving its output so far."""
        arguments, environment = list(map(str, arguments)), self.environment(**variables)
        path = self.folder / f"{arguments[0]}-{time.monotonic_ns()}.log"
        if self.python or "pythonpath" in variables or arguments[0] in ("up", "dev"):
            with path.open("w") as log:
                command = [self.python or sys.executable, "-m", "lumen_etl", *arguments]
                process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        else:
            process = Forked(arguments, environment, self.folder, path)
        process.log = path.read_text
        return process

    def command(self, *arguments, status=0, **variables):
        process = self.start(*arguments, **variables)
        try:
            assert process.wait(180) == status, process.log()
        finally:
            process.kill()
        assert "Traceback" not in process.log(), process.log()
        return process.log()

    @contextmanager
    def background(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        try:
            yield process
        finally:
            process.terminate()
            process.wait(60)
            print(process.log())
