"""Reads the events of SushiSwap v3, whose pools hold concentrated liquidity."""

import polars as pl

from lumen_etl.plugin import Extension, Value, extends, hookimpl, key, seeds, topic, topic_count, value
from lumen_plugins.protocols.operations import (
    as_swaps,
    json_array,
    kind_of,
    with_flows,
    with_pool_tokens,
)

FACTORY = "CD3KRKGDRVWPXVB3VXLUMQKMX6XZ6Q2H334IVZD4XXNAMKSRVQL5GLYF"
_PROTOCOL = pl.lit("sushiswap_v3").alias("protocol")
_PLACE = "event_id", "contract_id", "operation_id"


def _tokens(storage: Value) -> tuple[Value, Value]:
    """Returns the pool's two tokens from its instance storage."""
    return storage.field("params").field("token0"), storage.field("params").field("token1")


@extends("swaps", name="sushiswap_v3", version=2, fingerprint="ab0cea8f", events="swap")
def swaps(events: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    if (events := events.filter(topic_count() == 1)).is_empty():
        return events
    gained_a, gained_b = pl.col("gained_a"), pl.col("gained_b")
    rows = (
        events.select(
            *_PLACE,
            _PROTOCOL,
            raw_event_name=topic(0).symbol(),
            sender=value().field("sender").address(),
            recipient=value().field("recipient").address(),
            price=value().field("sqrt_price_x96").u256(),
            gained_a=value().field("amount0").i128(),
            gained_b=value().field("amount1").i128(),
        )
        .drop_nulls()
        .filter((gained_a > 0) != (gained_b > 0))  # A tiny amount can buy nothing, so the other side may be 0.
        .with_columns(flow_a=gained_a.cast(pl.String), flow_b=gained_b.cast(pl.String))
    )
    return as_swaps(with_pool_tokens(rows, operation_events, operation_changes, _tokens))


@extends("liquidity_events", name="sushiswap_v3", version=2, fingerprint="a4978736", events=["mint", "burn"])
def liquidity(events: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    if (events := events.filter(topic_count() == 1)).is_empty():
        return events
    owner, is_add = pl.col("owner"), pl.col("raw_event_name") == "mint"
    rows = (
        events.select(
            *_PLACE,
            "value",
            _PROTOCOL,
            raw_event_name=topic(0).symbol(),
            owner=value().field("owner").address(),
            tick=value().field("tick_lower").i32(),
            amount_a=value().field("amount0").u128(),
            amount_b=value().field("amount1").u128(),
            shares=value().field("amount").u128(),
        )
        .drop_nulls()
        .filter(pl.col("shares") != "0")  # A burn of nothing only updates a position's fees.
        .with_columns(
            event_kind=kind_of(is_add),
            # A contract that owns a position is a manager, which holds it for somebody whom a burn does not name.
            provider=pl.when(is_add)
            .then(value().field("sender").address())
            .when(owner.str.starts_with("G"))
            .then(owner),
        )
    )
    # A burn pays nothing until it is collected, so no transfer tells its tokens.
    rows = with_flows(rows).with_columns(pl.when(is_add).then(pl.col("flow_a", "flow_b")))
    return with_pool_tokens(rows, operation_events, operation_changes, _tokens)


@extends("pool_announcements", name="sushiswap_v3", fingerprint="0bc7dbd7", events="pool_created", contracts=FACTORY)
def pools(events: pl.DataFrame) -> pl.DataFrame:
    tokens = pl.concat_list(value().field("token0").address(), value().field("token1").address())
    return events.select("event_id", _PROTOCOL, pool=value().field("pool_address").address(), tokens=json_array(tokens))


@seeds("pools", name="sushiswap_v3", contracts=FACTORY)
def listed_pools(changes: pl.DataFrame) -> pl.DataFrame:
    """Returns the pools in the factory's storage, which has each under `[GetPool, token, token, fee]`."""
    return changes.filter(key().item(0).symbol() == "GetPool").select("change_id", _PROTOCOL, pool=value().address())


@hookimpl
def extend_tables() -> list[Extension]:
    return [swaps, liquidity, pools, listed_pools]
