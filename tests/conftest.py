import gc
import logging
import os
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from stellar_sdk import scval

from lumen_etl.config.settings import Settings
from lumen_etl.runtime.startup import tune_process
from lumen_etl.store.postgres.database import connect, open_database
from lumen_etl.testing import Chain, DevRpc, event, instance, mint, write, write_lake
from lumen_etl.testing.economy import USERS, simulated_transactions
from lumen_etl.testing.showcase import DEPLOYED_AT, Showcase
from tests.support import feeds
from tests.support.databases import MIGRATED, Databases, scratch_server
from tests.support.harness import MARKUP, Site, http_server, simulated_chain
from tests.support.pooler import pgbouncer
from tests.support.receivers import Receiver, followed

tune_process()  # Otherwise the garbage collector takes a twentieth of the time.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logging.getLogger("werkzeug").setLevel(logging.WARNING)

# The developer's own settings, above all their database, must not reach a test.
for name in [*Settings.model_fields, "dagster_home", "lumen_token"]:
    os.environ.pop(name.upper(), None)


def pytest_addoption(parser):
    parser.addoption("--pooler", action="store_true", help="connect through PgBouncer in session mode")
    parser.addoption("--publication", action="store_true", help="give each database a publication for all tables")


def pytest_collection_modifyitems(items):
    """Starts with the tests that have their own time limit, so that the run does not end waiting for one long test."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    gc.freeze()  # The collector need not walk the imported modules again.


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, pytestconfig):
    wal_level = "logical" if pytestconfig.option.publication else "minimal"
    with scratch_server(tmp_path_factory.mktemp("postgres"), wal_level=wal_level) as server:
        yield server


@pytest.fixture(scope="session")
def databases(cluster, pytestconfig):
    """The server's databases, with a template that is migrated."""
    made = Databases(cluster)
    made.create(MIGRATED, "template0")
    if pytestconfig.option.publication:  # Copies of the template inherit it.
        publish_all_tables(cluster.url(MIGRATED))
    with open_database(Settings(_env_file=None, database_url=cluster.url(MIGRATED))):
        return made


def publish_all_tables(url):
    with connect(url) as connection:
        connection.execute("create publication all_tables for all tables")


@pytest.fixture(scope="session")
def new_site(cluster, databases, tmp_path_factory, pytestconfig):
    """A function that returns a site whose database is a copy of `template`. A `name` lets it be a template too."""

    def make(template=MIGRATED, name=None):
        name = name or f"test_{uuid.uuid4().hex}"
        site = Site(url_of(name), tmp_path_factory.mktemp("site"), partial(databases.create, name, template))
        site.drop = partial(databases.drop, name)
        if template != MIGRATED:  # Any other template might be in use later.
            site.create_database()
        if pytestconfig.option.publication and template == "template0":
            publish_all_tables(cluster.url(name))
        return site

    url_of = cluster.url
    with ExitStack() as stack:
        if pytestconfig.option.pooler:
            url_of = stack.enter_context(pgbouncer(cluster, tmp_path_factory.mktemp("pgbouncer")))
        yield make


@pytest.fixture
def site(new_site):
    yield (made := new_site())
    made.drop()


@pytest.fixture
def blank_site(new_site):
    """Its database has no schema yet."""
    yield (made := new_site("template0"))
    made.drop()


@pytest.fixture(scope="session")
def chain():
    """Ledgers 2 to 99."""
    return simulated_chain(98)


@pytest.fixture(scope="session")
def lake(chain, tmp_path_factory):
    return write_lake(chain, tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LUMEN_TEST_DATA"):
        pytest.skip("LUMEN_TEST_DATA is not set to the folder of real Stellar data")
    return Path(os.environ["LUMEN_TEST_DATA"])


@pytest.fixture(scope="session")
def showcase(new_site):
    """The demo's contracts in ledgers 520 to 579, with a token named in markup: a site with RPC, and its chain."""
    site, contracts, chain = new_site(), Showcase(), Chain(520)
    markup = scval.to_string("<script>alert(1)</script>")
    metadata = {"METADATA": {"decimal": scval.to_uint32(2), "name": markup, "symbol": markup}}
    odd = [
        instance(MARKUP, b"\1" * 32, metadata),
        mint(MARKUP, USERS[0], 12345),
        event(MARKUP, [markup, markup], {markup: 1}),
    ]
    chain.close(*contracts.transactions(DEPLOYED_AT), *odd, write(MARKUP, ["Balance", USERS[0]], 12345))
    for ledger in range(521, 580):
        chain.close(*simulated_transactions(ledger), *contracts.transactions(ledger))
    site.load(write_lake(chain, site.folder / "lake"), 520, 579)
    with DevRpc(chain) as rpc:
        rpc.functions |= contracts.functions
        site.options |= {"rpc_url": rpc.url, "readyz_max_age_secs": 86_400}
        yield site, chain


@pytest.fixture(scope="session")
def moves_lake(tmp_path_factory):
    return feeds.lake_of(tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="session")
def changed_lake(tmp_path_factory):
    """The same headers, with other amounts in ledgers 27, 31 and 45."""
    return feeds.lake_of(tmp_path_factory.mktemp("lake"), changed=(27, 31, 45))


@pytest.fixture(scope="session")
def fed(new_site, moves_lake):
    """All of `moves_lake`, and its API. Not to be written to."""
    site = feeds.lean(new_site())
    site.load(moves_lake, 2, feeds.LAST)
    with site.api() as api:
        yield site, api


@pytest.fixture
def receiver():
    own = Receiver()
    with http_server(own.answer) as own.url:
        yield own
        own.released.set()


@pytest.fixture
def hooks(site, moves_lake):
    """A client with a key, of a database that a follower has brought to ledger 19."""
    site.options["webhook_allow_private_targets"] = "loopback"
    feeds.lean(site).load(moves_lake, 10, 19)
    followed(site, 19)
    with site.api() as api, feeds.client_of(api, key := site.new_key()) as client:
        api.headers["x-api-key"], client.api = key, api
        yield client
