"""`dump`."""

from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.dumps import dump_table, dumpable
from lumen_etl.settings import load_settings
from lumen_etl.store.database import open_database
from lumen_etl.store.schema import declared_tables


def run_dump(tables: list[str]) -> None:
    settings = load_settings()
    with open_database(settings) as database:
        with database.connect() as connection:
            if not (chosen := tables or dumpable(declared_tables(connection).values())):
                raise ConfigError("nothing has been indexed yet, so there is nothing to dump")
        for table in chosen:
            dumped = dump_table(database, settings, table)
            stop = f"; it stops there, since ledgers {dumped.hole} are not indexed" if dumped.hole else ""
            print(f"{table}: holds ledgers {dumped.ledgers or 'none'}, {dumped.rows_written:,} rows written{stop}")
