"""Opens the source that the settings name."""

from lumen_etl.errors import ConfigError
from lumen_etl.networks import Network
from lumen_etl.settings import Settings
from lumen_etl.sources.base import Source
from lumen_etl.sources.lake import PUBLIC_LAKES, Lake


def open_source(settings: Settings, network: Network | None = None) -> Source:
    """`network` is the database's, where that is known already."""
    network = settings.chosen_network or network
    url = settings.lake_url or (network and PUBLIC_LAKES.get(network.name))
    if not url:
        raise ConfigError("there is no source of ledgers: give --lake (LAKE_URL), or --network mainnet for the public lake")
    return Lake(url, network, signed=settings.lake_credentials)
