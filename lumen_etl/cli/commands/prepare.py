"""Implements `prepare`, which does the slow work of a first run ahead of time, as when building an image."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl

from lumen_etl.config.settings import DEFAULT_PARTITION_LEDGERS, Settings
from lumen_etl.native.slices import Slices
from lumen_etl.pipeline.encoding import Encoder
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.store.postgres.cluster import install_postgres
from lumen_etl.store.postgres.database import Database
from lumen_etl.testing import Chain
from lumen_etl.testing.economy import simulated_transactions
from lumen_etl.testing.showcase import Showcase
from lumen_etl.xdr import navigate, tags
from lumen_etl.xdr.buckets.scanner import BucketScanner
from lumen_etl.xdr.scan import Scanner


def run_prepare(settings: Settings) -> None:
    """Installs the private PostgreSQL, and encodes a few simulated ledgers so that Numba compiles every kernel."""
    with ThreadPoolExecutor(1) as background:
        postgres = None if settings.database_url else background.submit(install_postgres)
        chain, showcase, catalog = Chain(), Showcase(), load_catalog()
        scanner = Scanner(network=chain.network)
        for sequence in range(2, 12):
            chain.close(*simulated_transactions(sequence), *showcase.transactions(sequence))
        ledgers = [scanner.scan_one(chain.meta(sequence)) for sequence in range(2, 12)]
        list(BucketScanner(chain.network).scan([b""], is_hot_archive=False))
        navigate.items(Slices.of(pl.Series([b""])), tags.VEC)
        unconnected = Database("", chain.network, DEFAULT_PARTITION_LEDGERS)
        list(
            Encoder(
                unconnected, Constants(chain.network, settings), catalog.specs, list(catalog.appends.values())
            ).from_source(ledgers)
        )
        if postgres:
            postgres.result()
    print("Ready.")
