from functools import cache
from types import SimpleNamespace

import pytest

from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.testing import write_archive, write_lake
from tests.support.snapshots import LAST, churning_tokens, score_changes, scores

PLUGINS = {"state", "tokens", "transfers"}


@pytest.fixture(scope="session")
def built_in():
    """The declarations of the built-in plugins that the churning chain gives rows."""
    return [item for plugin in load_plugins() if plugin.name in PLUGINS for item in plugin.declarations]


@pytest.fixture(scope="session")
def world(new_site, tmp_path_factory, built_in):
    """By seed: a chain, its lake and archive, a site with all its history, and a maker of empty sites."""

    @cache
    def make(seed=0):
        chain, folder = churning_tokens(seed), tmp_path_factory.mktemp("world")

        def empty_site(*tables):
            site = new_site()
            site.options |= {"network": chain.network.passphrase, "partition_ledgers": 100}
            site.install(*built_in, *(tables or (score_changes, scores)))
            return site

        lake, whole = write_lake(chain, folder / "lake"), empty_site()
        whole.load(lake, 2, LAST)
        archive = write_archive(chain, folder / "archive")
        return SimpleNamespace(chain=chain, lake=lake, archive=archive, whole=whole, empty_site=empty_site)

    return make
