"""Reads Soroswap's events. They never name the tokens, but each comes with a write of the pair's instance."""

import polars as pl

from lumen_etl.plugin import Extension, Value, extends, hookimpl, key, placeholder, seeds, topic, topic_count, value
from lumen_plugins.protocols.operations import as_swaps, json_array, kind_of, with_flows, with_pool_tokens

FACTORY = "CA4HEQTL2WPEUYKYKCDOHCDNIV4QHNJ7EL4J4NQ6VADP7SYHVRYZ7AW2"
_PROTOCOL = pl.lit("soroswap").alias("protocol")
_PLACE = "event_id", "contract_id", "operation_id"


def _named(events: pl.DataFrame, *names: str) -> pl.DataFrame:
    """Returns the events whose second topic is one of these names."""
    return events.filter(topic(0).is_string(), topic_count() == 2, topic(1).symbol().is_in(names))


def _with_tokens(rows: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Adds `token_a` and `token_b`. One that the operation does not tell is filled from `pair_tokens` when read."""
    found = with_pool_tokens(rows, operation_events, operation_changes, _tokens)
    return found.with_columns(pl.coalesce(name, placeholder(name)) for name in ("token_a", "token_b"))


def _tokens(storage: Value) -> tuple[Value, Value]:
    """Returns the pair's two tokens from its instance storage."""
    return storage.entry(0), storage.entry(1)


@extends("swaps", name="soroswap", version=2, fingerprint="d478080f", events="SoroswapPair")
def swaps(events: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each swap in which the pair, on balance, gained one token and lost the other."""
    amounts = {f"{side}_{way}": value().field(f"amount_{side}_{way}").i128() for side in "01" for way in ("in", "out")}
    net_a, net_b = pl.col("0_in") - pl.col("0_out"), pl.col("1_in") - pl.col("1_out")
    rows = (
        _named(events, "swap")
        .select(*_PLACE, _PROTOCOL, raw_event_name=pl.lit("swap"), sender=value().field("to").address(), **amounts)
        .drop_nulls()
        .filter(*(pl.col(name) >= 0 for name in amounts), ((net_a > 0) & (net_b < 0)) | ((net_a < 0) & (net_b > 0)))
        .with_columns(recipient="sender", flow_a=net_a.cast(pl.String), flow_b=net_b.cast(pl.String))
    )
    return as_swaps(_with_tokens(rows, operation_events, operation_changes)) if len(rows) else rows


@extends("liquidity_events", name="soroswap", version=2, fingerprint="5d730f09", events="SoroswapPair")
def liquidity(events: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    if (events := _named(events, "deposit", "withdraw")).is_empty():
        return events
    rows = events.select(
        *_PLACE,
        _PROTOCOL,
        raw_event_name=topic(1).symbol(),
        event_kind=kind_of(topic(1).symbol() == "deposit"),
        provider=value().field("to").address(),
        amount_a=value().field("amount_0").i128(),
        amount_b=value().field("amount_1").i128(),
        shares=value().field("liquidity").i128(),
    ).drop_nulls()
    return _with_tokens(with_flows(rows), operation_events, operation_changes)


@extends("reserve_updates", name="soroswap", fingerprint="2e2013dd", events="SoroswapPair")
def reserves(events: pl.DataFrame) -> pl.DataFrame:
    return (
        _named(events, "sync")
        .select(
            "event_id",
            _PROTOCOL,
            token_a=placeholder("token_a"),
            token_b=placeholder("token_b"),
            amount_a=value().field("new_reserve_0").i128(),
            amount_b=value().field("new_reserve_1").i128(),
        )
        .drop_nulls()
    )


@extends("pool_announcements", name="soroswap", fingerprint="e2ca3b6d", events="SoroswapFactory", contracts=FACTORY)
def pools(events: pl.DataFrame) -> pl.DataFrame:
    tokens = pl.concat_list(value().field("token_0").address(), value().field("token_1").address())
    return _named(events, "new_pair").select(
        "event_id", _PROTOCOL, pool=value().field("pair").address(), tokens=json_array(tokens)
    )


@seeds("pools", name="soroswap", contracts=FACTORY)
def listed_pools(changes: pl.DataFrame) -> pl.DataFrame:
    """Returns the pairs in the factory's storage, which has each under its number and under its two tokens."""
    is_listing = key().item(0).symbol().is_in(["PairAddressesNIndexed", "PairAddressesByTokens"])
    tokens = json_array(key().item(1).each(Value.address))
    return changes.filter(is_listing).select("change_id", _PROTOCOL, pool=value().address(), tokens=tokens)


@hookimpl
def extend_tables() -> list[Extension]:
    return [swaps, liquidity, reserves, pools, listed_pools]
