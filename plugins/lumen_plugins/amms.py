"""Declares the tables of automated market makers (AMMs): swaps, liquidity changes, pools, reserves and candles.

Those tables have no functions of their own. Their rows come from extensions: those in `protocols`, and anyone else's.
"""

from typing import TYPE_CHECKING

import polars as pl

from lumen_etl.plugin import (
    Address,
    Amount,
    AppendTable,
    Json,
    LatestTable,
    Rollup,
    Text,
    View,
    filled_from,
    hookimpl,
    key,
    latest,
    listed_in,
    table,
    value,
)
from lumen_plugins.candles import candles, swap_candles, trade_candles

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


pools = latest(
    "pools", of=pool_announcements, key="pool", description="Each pool that a known factory has announced or lists."
)
_VERIFIED = listed_in(pools, "verified", "A known factory has announced this pool, or lists it in a snapshot.")


@table(
    fingerprint="a3d04b75",
    columns=[Address("token_a", "The pair's token 0."), Address("token_b", "Its token 1.")],
    newest_per="contract_id",
)
def pair_instances(changes: pl.DataFrame) -> pl.DataFrame:
    """One row for each write of an instance that has addresses under the keys 0 and 1, as a Soroswap pair does."""
    storage = value().storage()
    instances = changes.filter(key().is_instance_key())
    return instances.select(
        "change_id", token_a=storage.entry(0).address(), token_b=storage.entry(1).address()
    ).drop_nulls()


pair_tokens = latest(
    "pair_tokens",
    of=pair_instances,
    key="contract_id",
    description="The two tokens of each contract that is laid out as a Soroswap pair, whose events do not name them.",
    snapshot=True,
)


@table(
    columns=[
        _PROTOCOL,
        Address("sender", "Who traded. Soroswap names only the recipient, which stands in."),
        Address("recipient", "Who was paid, if the event says."),
        Address("sell_token", "What the pool took in. Null if neither the event, its operation nor the pool tells."),
        Address("buy_token", "What the pool paid out. Likewise."),
        Amount("sell_amount", "Fees included."),
        Amount("buy_amount", "How much of `buy_token` the pool paid out."),
        _EVENT_NAME,
        _VERIFIED,
        filled_from(pair_tokens, "sell_token", "buy_token"),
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
        filled_from(pair_tokens, "token_a", "token_b"),
    ],
    indexes=["provider"],
    needs_state=False,
)
def liquidity_events() -> None:
    """One row for each deposit into a pool or withdrawal from it."""


@table(
    columns=[
        _PROTOCOL,
        Address("token_a", "The pool's first token. Null if neither the operation nor the pool tells."),
        Address("token_b", "Its second token. Likewise."),
        Amount("amount_a", "The pool's reserve of `token_a`."),
        Amount("amount_b", "Its reserve of `token_b`."),
        Json("extra_tokens", "A third and later token."),
        Json("extra_amounts", "Their reserves, as decimal strings."),
        _VERIFIED,
        filled_from(pair_tokens, "token_a", "token_b"),
    ],
    newest_per="contract_id",
    needs_state=False,
)
def reserve_updates() -> None:
    """One row for each time that a pool tells its reserves."""


pool_reserves = latest(
    "pool_reserves",
    of=reserve_updates,
    key="contract_id",
    description="Each pool's reserves after its newest swap, deposit or withdrawal.",
)


@hookimpl
def register_tables() -> list[AppendTable | LatestTable | Rollup | View]:
    of_pools: list[AppendTable | LatestTable] = [
        pool_announcements,
        pools,
        pair_instances,
        pair_tokens,
        reserve_updates,
        pool_reserves,
    ]
    return [*of_pools, swaps, liquidity_events, trade_candles, swap_candles, candles]


@hookimpl
def extend_api() -> "list[ApiExtension]":
    from lumen_plugins.serving.amms import EXTENSIONS
    from lumen_plugins.serving.pages.amms import PANELS

    return [*EXTENSIONS, *PANELS]
