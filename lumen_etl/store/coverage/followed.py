"""Records which contracts the database follows, so that every process judges completeness by the same ones.

In this module, an empty set of contracts means every contract.
"""

from lumen_etl.store.coverage.members import expand
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.tables import CHOSEN_PREFIX, EVENTS


def record_followed_contracts(connection: Connection, selection: frozenset[str]) -> None:
    """Records the addresses and selectors that are followed."""
    connection.execute(
        "update lumen.progress set followed_contracts = %(ids)s where followed_contracts is distinct from %(ids)s",
        {"ids": sorted(selection)},
    )


def read_followed_contracts(connection: Connection) -> frozenset[str]:
    """Returns the contracts that were last recorded. Until then, it returns all for which any ledger is wanted."""
    contracts = scalar(
        connection,
        """select coalesce(followed_contracts,
                           array(select contract_id from lumen.wanted
                                 where (table_name = %s or starts_with(table_name, %s)) and not isempty(ledgers)))
           from lumen.progress""",
        [EVENTS.name, CHOSEN_PREFIX],
    )
    return frozenset() if EVERY_CONTRACT in contracts else expand(connection, contracts)
