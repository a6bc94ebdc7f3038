"""Declares the tables of automated market makers (AMMs): swaps, liquidity changes and pools.

The tables have no functions of their own. Their rows come from extensions: those in `protocols`, and anyone else's.
"""

from typing import TYPE_CHECKING

from lumen_etl.plugin import Address, Amount, AppendTable, Json, LatestTable, Text, hookimpl, latest, listed_in, table

if TYPE_CHECKING:
    from lumen_etl.plugin.api import ApiExtension

_PROTOCOL = Text("protocol", "Whose event shape it has. Anyone can emit any shape, so see `verified`.")
_EVENT_NAME = Text("raw_event_name", "What the pool called the event.")


@table(
    columns=[
        Text("protocol", "Whose factory it is."),
        Address("pool", "The pool's contract."),
        Json("tokens", "Its tokens, if named."),
    ]
)
def pool_announcements() -> None:
    """One row for each pool that a known factory announces."""


pools = latest("pools", of=pool_announcements, key="pool", description="Each pool that a known factory has announced.")
_VERIFIED = listed_in(pools, "verified", "A known factory's announcement of this pool is indexed.")


@table(
    columns=[
        _PROTOCOL,
        Address("sender", "Who traded. Soroswap names only the recipient, which stands in."),
        Address("recipient", "Who was paid, if the event says."),
        Address("sell_token", "What the pool took in. Null if neither the event nor its operation tells."),
        Address("buy_token", "What the pool paid out. Likewise."),
        Amount("sell_amount", "Fees included."),
        Amount("buy_amount", "How much of `buy_token` the pool paid out."),
        _EVENT_NAME,
        _VERIFIED,
    ],
    indexes=["sender", "sell_token", "buy_token"],
    needs_state=False,
)
def swaps() -> None:
    """One row for each swap in a pool, which is `contract_id`. A route over several pools has a row for each."""


@table(
    columns=[
        _PROTOCOL,
        Text("event_kind", "`add` or `remove`."),
        Address("provider", "Whose liquidity it is. Null if neither the event nor its operation tells."),
        Address("token_a", "The first token that was added or removed."),
        Address("token_b", "Null, with its amount, for a one-sided change."),
        Amount("amount_a", "How much of `token_a`."),
        Amount("amount_b", "How much of `token_b`."),
        Amount("shares", "Minted or burned. In a concentrated pool, units of liquidity."),
        Json("extra_tokens", "A third and later token."),
        Json("extra_amounts", "Their amounts, as decimal strings."),
        _EVENT_NAME,
        _VERIFIED,
    ],
    indexes=["provider"],
    needs_state=False,
)
def liquidity_events() -> None:
    """One row for each deposit into a pool or withdrawal from it."""


@hookimpl
def register_tables() -> list[AppendTable | LatestTable]:
    return [pool_announcements, pools, swaps, liquidity_events]


@hookimpl
def extend_api() -> "list[ApiExtension]":
    from lumen_plugins.serving.amms import EXTENSIONS

    return EXTENSIONS
