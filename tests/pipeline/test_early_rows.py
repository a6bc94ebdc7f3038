"""The follower stores a ledger's first tables while plugins make the rest. Nobody sees them, or waits long for them."""

import pytest

from lumen_etl.pipeline.follow import overlap
from lumen_etl.plugin import Amount, table
from lumen_etl.store.postgres.database import Lock
from lumen_etl.testing import DevRpc, write_lake
from lumen_plugins.transfers import transfers
from tests.pipeline.test_follower import assert_complete, catch_up, following, grow
from tests.support.example_tables import last_receipts
from tests.support.harness import simulated_chain, wait_until

LOCKS = f"""select count(*) from pg_locks join pg_database on oid = database and datname = current_database()
            where locktype = 'advisory' and classid in ({Lock.SEGMENT.value}, {Lock.LATEST_ROWS.value})"""
HAS_UPSERTED = """select count(*) from pg_locks join pg_database on oid = database and datname = current_database()
                  where relation = 'lumen_rows.last_receipts'::regclass and mode = 'RowExclusiveLock' """
pauses = {}


@table(columns=[Amount("amount")])
def second(transfers):
    pauses.pop("second", lambda: None)()
    return transfers


@table(columns=[Amount("amount")])
def third(second):
    pauses.pop("third", lambda: None)()
    return second


@pytest.mark.parametrize("is_slow", [False, True])
def test_early_rows_stay_unseen_and_are_taken_back_for_a_slow_plugin(site, new_site, tmp_path, monkeypatch, is_slow):
    chain, seen, expected = simulated_chain(4), [], new_site()
    for each in (site, expected):
        each.install(transfers, last_receipts, second, third)
    monkeypatch.setattr(overlap, "_PATIENCE_SECS", 60)

    def look():
        wait_until(lambda: site.value(HAS_UPSERTED))
        seen.extend(site.value(f"select max(ledger) from {name}") for name in ("events", "transfers", "last_receipts"))
        if is_slow:
            monkeypatch.setattr(overlap, "_PATIENCE_SECS", 0.01)
            pauses["third"] = lambda: wait_until(lambda: site.value(LOCKS) == 0)

    with DevRpc(chain) as rpc, following(site, rpc, "ledgers"):
        catch_up(site, chain)
        pauses["second"] = look
        grow(chain, 1)
        assert_complete(site, chain)
    assert seen == [chain.latest - 1] * 3
    expected.load(write_lake(chain, tmp_path), 2, chain.latest)
    for name in ("last_receipts", "third"):
        assert site.rows(name) == expected.rows(name) != []
