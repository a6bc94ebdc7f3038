"""Implements `skip`, which gives up on gaps: ledgers that are wanted but not held."""

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.store.coverage import gaps
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.postgres.database import open_database
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import RAW_TABLES


def skip_gaps(settings: Settings, first: int, last: int, table: str | None) -> None:
    """Gives up on the gaps from `first` to `last`, in the named table or, with None, in every table."""
    if first > last:
        raise ConfigError(f"--from {first} is after --to {last}")
    with open_database(settings) as database, database.connect() as connection:
        specs = {name: spec for name, spec in declared_tables(connection).items() if spec.public}
        if table and table not in specs:
            raise ConfigError(f"there is no table {table}; the tables are {', '.join(specs)}")
        # Raw tables come first, because giving up on their gaps also excuses the tables that are built from them.
        chosen = [specs[table]] if table else sorted(specs.values(), key=lambda spec: spec not in RAW_TABLES)
        skipped = Ranges.union(
            gaps.skip(connection, spec, span)
            for span in Ranges([(first, last)]) & Ranges([ALL_LEDGERS])
            for spec in chosen
        )
    print(f"Gave up on ledgers {skipped}." if skipped else f"There is no gap in ledgers {Span(first, last)}.")
