"""Checks that rewinds keep the names under which they are stored."""

import pytest

from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.rewinds import Rewind, RewindKind, RewindTarget
from lumen_etl.store.postgres.database import connect

STORED_NAMES = {
    "events": RewindTarget("events"),
    "events.enriched": rewinds.ENRICHMENT,
    "swaps.verified": RewindTarget("swaps", RewindKind.COLUMN, "verified"),
    "token_moves:pruned": RewindTarget("token_moves", RewindKind.PRUNED),
}


@pytest.mark.parametrize(("name", "target"), STORED_NAMES.items())
def test_a_target_is_stored_and_read_under_its_name(name, target):
    assert target.stored_name == name
    assert RewindTarget.parse(name) == target


def test_stored_rows_are_found_only_by_their_own_target(site):
    with connect(site.url) as connection:
        for name in STORED_NAMES:
            connection.execute("insert into lumen.rewinds (table_name, ledger, last_ledger) values (%s, 5, 9)", [name])
        newest = rewinds.generation(connection)
        assert set(rewinds.targets_since(connection, 0)) == set(STORED_NAMES.values())
        assert rewinds.targets_since(connection, newest) == []
        for target in STORED_NAMES.values():
            assert rewinds.between(connection, 0, newest, [target]) == [Rewind(target, 5, 9)]
