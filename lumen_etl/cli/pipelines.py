"""Opens the pipeline for the commands that write or verify rows.

A pipeline joins the sources of ledgers, the database and the plugins' tables. An installation is the plugins that
loaded, together with the errors of those that did not.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from lumen_etl.config.environment import expose_to_plugins
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.installation import Installation, load_installation
from lumen_etl.sources.choice import Sources
from lumen_etl.store.postgres.database import open_database


def find_sources(settings: Settings, *, live: bool = False) -> Sources:
    """Returns the sources that the settings name. If they name no network or source, the database's network is used.

    `live` asks for an RPC server even when there is a lake.
    """
    if settings.network or settings.names_a_source:
        return Sources(settings, live=live)
    with open_database(settings) as database:
        return Sources(settings, database.network, live=live)


@contextmanager
def open_indexed(settings: Settings) -> Iterator[Pipeline]:
    """Opens a pipeline on the network that is already indexed, without contacting a source to ask for its network."""
    with open_database(settings) as database:
        if database.network is None:
            raise ConfigError("nothing has been indexed yet")
        installation = load_installation(settings.plugins_dir)
        with open_with_plugins(settings, Sources(settings, database.network), installation) as pipeline:
            yield pipeline


@contextmanager
def open_pipeline(settings: Settings, sources: Sources) -> Iterator[Pipeline]:
    """Opens a pipeline for writing every table. If a plugin did not load, this raises after the block has run."""
    installation = load_installation(settings.plugins_dir)
    with open_with_plugins(settings, sources, installation) as pipeline:
        yield pipeline
    if installation.problems:
        raise PluginError(f"the other tables were written, but {installation.problems[0]}")


@contextmanager
def open_with_plugins(settings: Settings, sources: Sources, installation: Installation) -> Iterator[Pipeline]:
    """Opens a pipeline on the sources' network with the plugins that loaded, and logs why any others did not."""
    installation.log_problems()
    settings, catalog = settings.model_copy(update={"network": sources.network.passphrase}), installation.catalog
    expose_to_plugins(network=sources.network.passphrase)
    with open_database(settings) as database, closing(Pipeline(settings, database, catalog, sources)) as pipeline:
        yield pipeline
