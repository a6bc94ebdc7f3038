"""Checks what `publishing` guarantees, and that no code publishes in any other way."""

import re
from pathlib import Path

import pytest

from lumen_etl.store.coverage.progress import CHANGES_CHANNEL, read_progress
from lumen_etl.store.postgres.database import Lock, connect, lock_holders
from lumen_etl.store.publishing import publishing

ROOT = Path(__file__).parents[2]
PUBLISHING = "lumen_etl/store/publishing.py"


def files_matching(pattern):
    paths = (path for folder in ("lumen_etl", "api", "plugins") for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT).as_posix() for path in paths if re.search(pattern, path.read_text("utf-8"))}


def test_only_publishing_takes_the_publish_lock():
    assert files_matching(r"""\.PUBLISH\b|["']PUBLISH["']""") == {PUBLISHING}
    assert files_matching(rf"(?i){Lock.PUBLISH:x}|{Lock.PUBLISH:d}") == {"lumen_etl/store/postgres/database.py"}


def test_only_publishing_raises_the_revision_and_notifies():
    assert files_matching(rf"revision = revision \+|notify\W+(CHANGES_CHANNEL|{CHANGES_CHANNEL})") == {PUBLISHING}


@pytest.fixture
def writer(site):
    with connect(site.url) as connection:
        yield connection


@pytest.fixture
def reader(site):
    with connect(site.url) as connection:
        connection.execute(f"listen {CHANGES_CHANNEL}")
        yield connection


def test_a_change_is_announced_when_the_enclosing_transaction_commits(writer, reader):
    before = read_progress(reader).revision
    with writer.transaction():
        with publishing(writer):
            assert lock_holders(reader, Lock.PUBLISH)
        assert lock_holders(reader, Lock.PUBLISH)
        assert read_progress(reader).revision == before
    assert len(list(reader.notifies(timeout=30, stop_after=1))) == 1
    assert read_progress(reader).revision == before + 1
    assert not lock_holders(reader, Lock.PUBLISH)


def test_a_block_that_fails_or_changes_nothing_announces_nothing(writer, reader):
    before = read_progress(reader)

    def fail():
        with publishing(writer):
            writer.execute("update lumen.progress set errors = errors + 1")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    with publishing(writer) as publication:
        publication.has_changes = False
    writer.execute(f"notify {CHANGES_CHANNEL}, 'last'")
    assert [notice.payload for notice in reader.notifies(timeout=30, stop_after=1)] == ["last"]
    assert read_progress(reader) == before
    assert not lock_holders(reader, Lock.PUBLISH)
