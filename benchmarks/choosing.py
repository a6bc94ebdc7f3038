"""Measures the disk that `--wasm any` takes, against a backfill of every contract.

python -m benchmarks.choosing LAKE
"""

import argparse
from pathlib import Path

from benchmarks.common import new_home, show
from lumen_etl.sources.lake import Lake
from lumen_etl.store.postgres.database import scalar

_SIZE = "select pg_database_size(current_database())"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--ledgers", type=int, default=1000)
    arguments = parser.parse_args()
    lake = str(arguments.lake.resolve())
    extent = Lake(lake).extent()
    assert extent
    bounds = "--from", extent.first, "--to", extent.first + arguments.ledgers - 1
    sizes = []
    for name, options in (("--wasm any", ["--wasm", "any"]), ("Every contract", [])):
        with new_home() as home, home.connection() as connection:
            empty = scalar(connection, _SIZE)  # The backfill's tables and its Dagster run count as growth.
            seconds, _ = home.time("backfill", "--lake", lake, *bounds, *options)
            sizes.append(scalar(connection, _SIZE) - empty)
            show(f"{name}: growth of the database, and time", f"{sizes[-1] / 1e6:,.1f} MB, {seconds:.0f} s")
    show("--wasm any, as a share of every contract", f"{sizes[0] / sizes[1]:.1%}")


if __name__ == "__main__":
    main()
