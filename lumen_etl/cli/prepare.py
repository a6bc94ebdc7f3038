"""`prepare`."""

from concurrent.futures import ThreadPoolExecutor

from lumen_etl.pipeline.catalog import load_catalog
from lumen_etl.pipeline.encoding import Encoder
from lumen_etl.settings import DEFAULT_PARTITION_LEDGERS, load_settings
from lumen_etl.store.cluster import install_postgres
from lumen_etl.store.database import Database
from lumen_etl.testing import Chain
from lumen_etl.testing.economy import simulated_transactions
from lumen_etl.xdr.scan import Scanner


def run_prepare() -> None:
    """Encoding a few simulated ledgers compiles every kernel, and Numba keeps the result."""
    with ThreadPoolExecutor(1) as background:
        postgres = None if load_settings().database_url else background.submit(install_postgres)
        chain, scanner, catalog = Chain(), Scanner(), load_catalog()
        ledgers = [scanner.scan_one(chain.meta(chain.close(*simulated_transactions(seed)))) for seed in range(10)]
        nowhere = Database("", chain.network, DEFAULT_PARTITION_LEDGERS)
        list(Encoder(nowhere, catalog.specs, list(catalog.appends.values())).from_source(ledgers))
        if postgres:
            postgres.result()
    print("Ready.")
