"""What the commands that write have in common."""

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
    """With no network, lake or RPC named, the network is the database's."""
    if settings.network or settings.lake_url or settings.rpc_url:
        return Sources(settings, live=live)
    with open_database(settings) as database:
        return Sources(settings, database.network, live=live)


@contextmanager
def open_indexed(settings: Settings) -> Iterator[Pipeline]:
    """On the database's own network, for a command that may never need a source."""
    with open_database(settings) as database:
        if database.network is None:
            raise ConfigError("nothing has been indexed yet")
        installation = load_installation(settings.plugins_dir)
        with open_with_plugins(settings, Sources(settings, database.network), installation) as pipeline:
            yield pipeline


@contextmanager
def open_pipeline(settings: Settings, sources: Sources) -> Iterator[Pipeline]:
    """For a command that writes every table. If a plugin does not load, it fails after writing the others."""
    installation = load_installation(settings.plugins_dir)
    with open_with_plugins(settings, sources, installation) as pipeline:
        yield pipeline
    if installation.problems:
        raise PluginError(f"the other tables were written, but {installation.problems[0]}")


@contextmanager
def open_with_plugins(settings: Settings, sources: Sources, installation: Installation) -> Iterator[Pipeline]:
    installation.log_problems()
    settings, catalog = settings.model_copy(update={"network": sources.network.passphrase}), installation.catalog
    expose_to_plugins(network=sources.network.passphrase)
    with open_database(settings) as database, closing(Pipeline(settings, database, catalog, sources)) as pipeline:
        yield pipeline
