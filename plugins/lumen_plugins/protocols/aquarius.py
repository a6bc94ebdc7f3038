"""Reads Aquarius's events. Its constant-product, stableswap and concentrated pools share their event shapes."""

import polars as pl

from lumen_etl.plugin import Extension, Value, extends, hookimpl, key, seeds, topic, topic_count, topics, value
from lumen_plugins.protocols.operations import (
    from_share_token,
    instances_of,
    json_array,
    kind_of,
    nearest,
    one_row_per_pool,
    spread,
    token_moves,
    with_stored,
)

ROUTER = "CBQDHNBFBZYE4MKPWBSJOPIYLW4SFSXAXUTSXJN76GNKYVYPCKWC6QUK"  # It is also the factory.
_PROTOCOL = pl.lit("aquarius").alias("protocol")
_PLACE = "event_id", "contract_id", "operation_id", "position"


def _routed(operation_events: pl.DataFrame, *names: str, **details: pl.Expr) -> pl.DataFrame:
    """Returns the router's events of these names, with the pool as `contract_id`, the `user` and the `details`.

    The router's event follows the pool's. No other contract is trusted to name the user.
    """
    routed = operation_events.filter(pl.col("event_name").is_in(names), contract_id=ROUTER)
    return routed.select(
        "operation_id", "position", contract_id=value().item(0).address(), user=topic(2).address(), **details
    )


@extends("swaps", name="aquarius", fingerprint="e0e61216", events="trade")
def swaps(events: pl.DataFrame, operation_events: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each trade. If it came through the router, the router's user is the sender."""
    rows = (
        events.filter(topic_count() == 4)
        .select(
            *_PLACE,
            _PROTOCOL,
            raw_event_name=topic(0).symbol(),
            sell_token=topic(1).address(),
            buy_token=topic(2).address(),
            sender=topic(3).address(),
            sell_amount=value().item(0).i128(),
            buy_amount=value().item(1).i128(),
            fee=value().item(2).i128(),
        )
        .drop_nulls()
    )
    user = pl.when(pl.col("sender") == ROUTER).then("user")
    routed = nearest(rows, _routed(operation_events, "swap"), "forward", "contract_id")
    return routed.with_columns(sender=pl.coalesce(user, "sender"))


@extends(
    "liquidity_events",
    name="aquarius",
    version=2,
    fingerprint="af99b113",
    events=["deposit_liquidity", "withdraw_liquidity"],
)
def liquidity(events: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each deposit or withdrawal.

    The pool's event does not name the provider. That is taken from a position's update, or else from the mint or burn
    of the shares, or else from the router's event.
    """
    tokens, numbers = pl.col("tokens"), pl.col("numbers")
    rows = (
        events.select(
            *_PLACE,
            _PROTOCOL,
            raw_event_name=topic(0).symbol(),
            event_kind=kind_of(pl.col("event_name") == "deposit_liquidity"),
            tokens=topics(Value.address).list.slice(1),
            numbers=value().each(lambda item: item.i128().cast(pl.String)),
        )
        .drop_nulls()
        .filter(
            tokens.list.len() >= 2,
            numbers.list.len() == tokens.list.len() + 1,
            pl.concat_list(tokens, numbers).list.drop_nulls().list.len() == 2 * tokens.list.len() + 1,
        )
        .with_columns(shares=numbers.list.first(), amounts=numbers.list.slice(1))  # Shares come first.
    )
    minted = token_moves(operation_events).filter(pl.col("kind").is_in(["mint", "burn"]))
    holders = minted.with_columns(
        event_kind=kind_of(pl.col("kind") == "mint"), shares="amount", holder=pl.coalesce("to_addr", "from_addr")
    )
    rows = with_stored(rows, operation_changes, share_token=lambda storage: storage.entry(["TokenShare"]))
    rows = from_share_token(rows, holders, "holder", "event_kind", "shares")

    positions = operation_events.filter(event_name="position_update")
    positions = positions.select("operation_id", "position", "contract_id", owner=topic(1).address())
    rows = nearest(rows, positions, "forward", "contract_id")

    is_deposit = pl.col("event_name") == "deposit"
    shares = pl.when(is_deposit).then(value().item(2).u128()).otherwise(value().item(1).u128())
    routed = _routed(operation_events, "deposit", "withdraw", event_kind=kind_of(is_deposit), shares=shares)
    rows = nearest(rows, routed, "forward", "contract_id", "event_kind", "shares")
    # A pool that takes the shares before it burns them is not the provider.
    holder = pl.when(pl.col("holder") != pl.col("contract_id")).then("holder")
    return spread(rows).with_columns(provider=pl.coalesce("owner", holder, "user"))


@extends("reserve_updates", name="aquarius", fingerprint="53c08138", events="update_reserves")
def reserves(events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each update. Its tokens are in the pool's instance, under keys that depend on its type."""
    amounts, storage = pl.col("amounts"), Value(pl.col("storage"))
    rows = (
        events.filter(topic_count() == 1)
        .select(*_PLACE, _PROTOCOL, amounts=value().each(lambda item: item.i128().cast(pl.String)))
        .filter(amounts.list.len() >= 2, amounts.list.drop_nulls().list.len() == amounts.list.len())
    )
    first = pl.coalesce(storage.entry([name]).address() for name in ("TokenA", "Token0"))
    second = pl.coalesce(storage.entry([name]).address() for name in ("TokenB", "Token1"))
    tokens = pl.coalesce(storage.entry(["Tokens"]).each(Value.address), pl.concat_list(first, second))
    stored = instances_of(rows, operation_changes).with_columns(tokens=tokens)
    return spread(rows.join(stored, on=["operation_id", "contract_id"], how="left"))


@extends("pool_announcements", name="aquarius", fingerprint="f3eb5ef5", events="add_pool", contracts=ROUTER)
def pools(events: pl.DataFrame) -> pl.DataFrame:
    tokens = json_array(topic(1).each(Value.address))
    return events.select("event_id", _PROTOCOL, pool=value().item(0).address(), tokens=tokens)


@seeds("pools", name="aquarius", contracts=ROUTER)
def listed_pools(changes: pl.DataFrame) -> pl.DataFrame:
    """Returns the pools in the router's storage, which has a Map of them for each set of tokens."""
    addresses = value().each_value(lambda pool: pool.field("address").address())
    listings = changes.filter(key().item(0).symbol() == "TokensSetPools")
    return one_row_per_pool(listings.select("change_id", _PROTOCOL, pool=addresses))


@hookimpl
def extend_tables() -> list[Extension]:
    return [swaps, liquidity, reserves, pools, listed_pools]
