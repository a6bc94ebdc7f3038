"""Reads which tables are *chosen*: wanted by name, as `--table` wants them, and so without their inputs.

A row of `lumen.wanted` that is named for a raw table wants every table that can be built from it. A chosen table has
rows of its own, whose names start with `only `.
"""

from collections import defaultdict

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.members import resolve_keys
from lumen_etl.store.coverage.records import ALL_LEDGERS, to_multirange, to_ranges
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import CHOSEN_PREFIX


def read_chosen(connection: Connection, within: Span = ALL_LEDGERS) -> dict[str, dict[str, Ranges]]:
    """Returns the ledgers of the span in which each append table is chosen, by table and then by contract."""
    rows = connection.execute(
        """select table_name, contract_id, ledgers * %(span)s from lumen.wanted
           where starts_with(table_name, %(prefix)s) and ledgers && %(span)s""",
        {"span": to_multirange(within), "prefix": CHOSEN_PREFIX},
    ).fetchall()
    keys = resolve_keys(connection, (key for _, key, _ in rows))
    chosen: dict[str, dict[str, Ranges]] = defaultdict(dict)
    for name, contract, ledgers in rows:
        chosen[name.removeprefix(CHOSEN_PREFIX)][keys[contract]] = to_ranges(ledgers)
    return dict(chosen)
