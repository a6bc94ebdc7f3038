import os
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lumen_etl.settings import Settings
from lumen_etl.store.cluster import Cluster
from lumen_etl.store.database import connect
from lumen_etl.testing import write_lake
from tests.harness import Site, simulated_chain

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The developer's own settings, above all their database, must not reach a test.
for name in [*Settings.model_fields, "dagster_home"]:
    os.environ.pop(name.upper(), None)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    server = Cluster(tmp_path_factory.mktemp("postgres"), shared_buffers="128MB", max_locks_per_transaction=64)
    with server.running():
        yield server


@pytest.fixture(scope="session")
def new_site(cluster, tmp_path_factory):
    def make():
        name = f"test_{uuid.uuid4().hex}"
        with connect(cluster.url("postgres")) as connection:
            connection.execute(f"create database {name}")
        return Site(cluster.url(name), tmp_path_factory.mktemp("site"))

    return make


@pytest.fixture
def site(new_site):
    return new_site()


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
