"""Computes a view's rows for a plugin's test. A view is SQL, so this uses a temporary PostgreSQL server."""

import tempfile
from contextlib import closing
from pathlib import Path

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.transform.detached import Row
from lumen_etl.pipeline.transform.view_preview import view_rows
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import open_database
from lumen_etl.testing.chain import Ledgers
from lumen_etl.testing.lakes import write_lake


def rows_of_view(catalog: Catalog, name: str, chain: Ledgers) -> list[Row]:
    """Stores the chain in a new database, and returns the view's rows in the order of its key.

    Raises the error of the view, or of any table under it that fails.
    """
    with tempfile.TemporaryDirectory(prefix="lumen-view-") as folder:
        lake = write_lake(chain, Path(folder) / "lake")
        # This reads nothing from the environment, which may name the author's own database.
        settings = Settings.model_construct(lumen_home=Path(folder), lake_url=str(lake))
        sources = Sources(settings)
        with (
            open_database(settings, sources.network) as database,
            closing(Pipeline(settings, database, catalog, sources)) as pipeline,
        ):
            report = pipeline.run(Job(Scope(Span(chain.first, chain.latest)), catalog.everything, with_state=True))
            for table in (*catalog.select([name]), *catalog.without_views([name]), name):
                if error := report.tables[table].error:
                    raise error
            return list(view_rows(pipeline.connection, catalog.views[name], ALL_LEDGERS).values())
