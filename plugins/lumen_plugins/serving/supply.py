"""Works out a token's number of holders and its supply from the table `balances`, where that has all of its holders."""

from lumen_etl.plugin.api import Paging, Row, TableReader

_FIGURES = ("holders", "total_balance", "supply")
_INCOMPLETE = "Some of its balances may be in ledgers that are not indexed."
_NOT_COUNTED = "The balances have not been counted yet. A follower, a backfill or a rebuild does that."
_OTHER_LAYOUT = "It has no balance under a storage key that is recognized. See BALANCE_KEY_SYMBOL."
_ALSO_IN_CLASSIC_ENTRIES = (
    "Classic liquidity pools and claimable balances hold some of a Stellar asset too, and they are not indexed. "
    "`total_balance` is what accounts and contracts hold."
)


def holdings(reader: TableReader, contract: str) -> tuple[Row, dict[str, str]]:
    """Returns the token's `holders`, `total_balance` and `supply`, and the reason for each one that is null."""

    def none_known(reason: str) -> tuple[Row, dict[str, str]]:
        return dict.fromkeys(_FIGURES), dict.fromkeys(_FIGURES, reason)

    # The coverage is read first, so that it never claims more than the total holds.
    first_page = reader.page("balances", Paging(limit=1), contract=contract)
    if not first_page.coverage.is_complete:
        return none_known(" ".join(filter(None, [_INCOMPLETE, first_page.coverage.hint])))
    if (counted := reader.contract_total("balances", contract)) is None:
        return none_known(_NOT_COUNTED)
    figures = {"holders": counted.nonzero_rows, "total_balance": counted.total}
    if reader.is_asset(contract):
        return figures | {"supply": None}, {"supply": _ALSO_IN_CLASSIC_ENTRIES}
    return (figures | {"supply": counted.total}, {}) if first_page.rows else none_known(_OTHER_LAYOUT)
