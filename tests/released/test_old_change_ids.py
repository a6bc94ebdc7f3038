"""Storage changes that 0.3.0 numbered in its node's order keep their ids, and nothing collides with them.

That release made the database in `released/0.3.0-change-order.sql.gz` from the ledgers beside it: 2 and 3 for every
contract, and 4 to 7 for X alone. Each ledger has an operation of X, Y and Z, one of Y and Z, and evictions.
"""

import gzip
from pathlib import Path

import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.postgres.database import connect
from lumen_etl.testing import Chain, contract
from lumen_etl.testing.lakes import LakeWriter
from lumen_etl.testing.node_order import in_node_order
from lumen_etl.xdr.scan import split_ledgers
from tests.pipeline.test_verify import findings
from tests.support import oracle

X, Y, Z = (contract(name) for name in "xyz")
CHANGED = ("storage_changes", "balance_changes", "contract_data", "balances", "contract_data_latest")


def released(suffix):
    return gzip.decompress((Path(__file__).parent / f"0.3.0-change-order.{suffix}.gz").read_bytes())


@pytest.fixture(scope="module")
def metas():
    return [in_node_order(raw, 1) for raw in split_ledgers(released("xdr"))]


@pytest.fixture(scope="module")
def other_lake(metas, tmp_path_factory):
    writer = LakeWriter(folder := tmp_path_factory.mktemp("lake"), Chain().network)
    for ledger, meta in enumerate(metas, 2):
        writer.write(ledger, [meta])
    return folder


@pytest.fixture
def old(blank_site):
    with connect(blank_site.url) as connection:
        connection.execute(released("sql").decode())
    return blank_site


def rebuilt(site):
    with site.pipeline() as pipeline:
        assert not site.run(pipeline, 2, 7, tables=site.catalog.appends).problems
    return site


def rewinds(site):
    return site.query("select * from lumen.rewinds order by id")


def test_they_verify_alone_and_against_another_node(old, other_lake):
    before = old.rows("storage_changes")
    assert findings(old) == findings(old, other_lake) == {}
    assert findings(rebuilt(old), other_lake) == {}
    assert old.rows("storage_changes") == before


@pytest.mark.parametrize(("first", "last", "contracts"), [(2, 3, []), (2, 7, [X])])
def test_reading_them_again_from_another_node_changes_nothing(old, other_lake, first, last, contracts):
    # Reading them again adds the detail tables, which that release did not have.
    added = {spec.name for spec in old.catalog.specs if spec.details}

    def earlier_contents():
        tables = {name: rows for name, rows in old.dump().items() if name not in added}
        tables["summaries"] = [row for row in tables["summaries"] if row["table_name"] not in added]
        return tables, [row for row in rewinds(old) if row["table_name"] not in added]

    rebuilt(old)
    before = earlier_contents()
    report = old.load(other_lake, first, last, contracts=contracts, force=True)
    assert report.tables["storage_changes"].comparison == "identical"
    assert earlier_contents() == before


@pytest.mark.parametrize("additions", [[[Y], [Z]], [[Z], []], [[]]])
def test_contracts_added_later_get_ids_of_their_own(old, other_lake, metas, additions):
    before = {table: rebuilt(old).rows(table) for table in CHANGED}
    for contracts in additions:
        assert not old.load(other_lake, 4, 7, contracts=contracts).problems
        assert findings(old, other_lake) == {}
    for table, rows in before.items():
        assert [row for row in old.rows(table) if row["contract_id"] == X] == [r for r in rows if r["contract_id"] == X]

    def by_entry(rows):
        """The sort is stable, so this also compares the order of each entry's changes."""
        return sorted(rows, key=lambda row: (row["contract_id"], row["key"]))

    expected = [row for meta in metas for row in oracle.changes(oracle.body(meta))]
    assert by_entry(old.rows("storage_changes", "change_id")) == by_entry(expected)
    assert old.value("select count(distinct change_id) from storage_changes") == len(expected)


@pytest.mark.parametrize(
    "damage",
    [
        "update {} set value = 'x' where {}",
        "update {} set position = position + 50 where {}",
        "delete from {} where {}",
    ],
)
@pytest.mark.parametrize("ledger", [3, 5])
def test_damage_to_them_is_found_and_repaired(old, other_lake, damage, ledger):
    whole = rebuilt(old).dump()
    one = f"(ledger, position) = ({ledger}, (select min(position) from storage_changes where ledger = {ledger}))"
    old.query(damage.format("lumen_rows.storage_changes", one))
    assert findings(old, other_lake, repair=True) == {"storage_changes": Ranges.of([ledger])}
    assert old.dump() == whole
    assert findings(old, other_lake) == {}
