import shutil

import pytest

from lumen_etl.testing import write_archive
from tests.support.archives import churning_chain


@pytest.fixture(scope="package")
def archived_chain():
    """Ledgers 2 to 200, with the checkpoints 63, 127 and 191."""
    return churning_chain(0)


@pytest.fixture(scope="package")
def archive(archived_chain, tmp_path_factory):
    """The folder of that chain's archive, which is not to be changed."""
    return write_archive(archived_chain, tmp_path_factory.mktemp("archive"))


@pytest.fixture
def copy(archive, tmp_path):
    return shutil.copytree(archive, tmp_path / "copy")
