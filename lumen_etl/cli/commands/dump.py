"""Implements `dump`, which brings the tables' Parquet files and their signed manifests up to date."""

import typer

from lumen_etl.cli.progress import console
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline.export.dumps import OutdatedDumpError, dump_table, dumpable
from lumen_etl.pipeline.export.latest_dumps import dump_latest_table
from lumen_etl.store.postgres.database import open_database
from lumen_etl.store.schema.view_declarations import declared_with_views


def run_dump(settings: Settings, tables: list[str]) -> None:
    """Dumps the named tables or, if there are none, every table that can be dumped."""
    with open_database(settings) as database:
        with database.connect() as connection:
            declared = declared_with_views(connection).values()
            latest = [spec.name for spec in declared if spec.latest_of and spec.public]
            if not (chosen := tables or [*dumpable(declared), *latest]):
                raise ConfigError("nothing has been indexed yet, so there is nothing to dump")
        failed = False
        for table in chosen:
            try:
                if table in latest:
                    print(f"{table}: {dump_latest_table(database, settings, table):,} rows written")
                    continue
                dumped = dump_table(database, settings, table)
            except (OutdatedDumpError, PluginError) as error:  # The other tables are still dumped.
                console.print(f"error: {error}")
                failed = True
            else:
                summary = f"{table}: holds ledgers {dumped.ledgers}, {dumped.rows_written:,} rows written"
                print("; ".join([summary, *dumped.omissions()]))
    if failed:
        raise typer.Exit(1)
