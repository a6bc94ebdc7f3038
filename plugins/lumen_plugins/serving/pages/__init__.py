"""What the built-in plugins add to the explorer. Each module lists its tabs and sections in `PANELS`.

Their templates are in `serving/templates`. A template that serves both a tab and a section gets `is_preview` in the
section, and then shows a heading and no links to further pages.
"""

from collections.abc import Callable

from lumen_etl.plugin.api import (
    PanelRequest,
    Row,
    TableReader,
    format_number,
    token_decimals,
    token_symbol,
    whole_tokens,
)

PREVIEW_ROWS = 8


def preview_of(load: Callable[[TableReader, PanelRequest, int], Row]) -> Callable[[TableReader, PanelRequest], Row]:
    """Returns the `load` of a section that shows the first rows of a tab. The tab's `load` takes a number of rows."""
    return lambda reader, request: load(reader, PanelRequest(request.address, {}), PREVIEW_ROWS) | {"is_preview": True}


def is_token(reader: TableReader, contract: str) -> bool:
    """Returns whether the contract has a fungible token's metadata or events."""
    has_decimals = token_decimals(reader.tokens([contract]).get(contract)) is not None
    return has_decimals or reader.first_ledger("transfers", contract) is not None


def rounded_amount(units: str, token: Row | None) -> str:
    """Returns an amount as a figure shows it, such as `1.23M USDC`."""
    return f"{format_number(whole_tokens(units, token))} {token_symbol(token)}"


def first_sentence(text: str) -> str:
    """Returns as much of an explanation as fits below a figure."""
    return text.partition(". ")[0].rstrip(".")
