"""Scans ledgers into the six detail frames, and compares them with the oracle's rows."""

import json

from lumen_etl.testing.node_order import in_node_order
from lumen_etl.xdr.details.frames import detail_frames
from lumen_etl.xdr.scan import Scanner
from tests.support import details_oracle

JSON_COLUMNS = {"operation_types", "signers", "args", "result", "error"}


def rows_of_ledgers(ledgers):
    """Returns the rows of each frame by its name, with JSON parsed."""
    frames = detail_frames([ledger.header for ledger in ledgers], [ledger.details for ledger in ledgers])
    return {
        name: [
            {column: json.loads(value) if value and column in JSON_COLUMNS else value for column, value in row.items()}
            for row in frame.to_dicts()
        ]
        for name, frame in frames.items()
    }


def scanned(metas, network, contracts=()):
    return rows_of_ledgers(list(map(Scanner(contracts, network).scan_one, metas)))


def assert_details_equal_the_sdk(metas, network, filters=None):
    """Checks every row unfiltered, under each filter and in another node's order, and returns the unfiltered rows.

    By default, each contract that the ledgers involve is a filter.
    """
    expected = details_oracle.of_ledgers(metas, network.passphrase)
    if filters is None:
        involved = {contract for rows in expected.values() for row in rows for contract in row.get("concerns", ())}
        filters = [[contract] for contract in sorted(involved - {None}) if contract.startswith("C")]
    reordered = [in_node_order(meta, 7) for meta in metas]
    for source, contracts in [(metas, ()), *((reordered, contracts) for contracts in [(), *filters])]:
        found = scanned(source, network, contracts)
        for name, rows in details_oracle.under_filter(expected, contracts).items():
            assert len(found[name]) == len(rows), (name, contracts)
            for found_row, row in zip(found[name], rows, strict=True):
                assert found_row == row, (name, contracts)
    return details_oracle.under_filter(expected)
