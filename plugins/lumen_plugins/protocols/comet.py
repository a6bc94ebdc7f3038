"""Reads Comet's events. Comet has no known factory, and mints shares without an event."""

import polars as pl

from lumen_etl.plugin import Extension, Value, extends, hookimpl, key, topic, topic_count, value
from lumen_plugins.protocols.operations import kind_of, nearest, spread, token_moves, written_by_pools

_PROTOCOL = pl.lit("comet").alias("protocol")


def _named(events: pl.DataFrame, *names: str) -> pl.DataFrame:
    """Returns the events whose second topic is one of these names, which is added as `raw_event_name`."""
    named = events.filter(~topic(0).is_string(), topic_count() == 2).with_columns(raw_event_name=topic(1).symbol())
    return named.filter(pl.col("raw_event_name").is_in(names))


@extends("swaps", name="comet", fingerprint="97c36b79", events="POOL")
def swaps(events: pl.DataFrame) -> pl.DataFrame:
    rows = _named(events, "swap").select(
        "event_id",
        "raw_event_name",
        _PROTOCOL,
        sender=value().field("caller").address(),
        sell_token=value().field("token_in").address(),
        buy_token=value().field("token_out").address(),
        sell_amount=value().field("token_amount_in").i128(),
        buy_amount=value().field("token_amount_out").i128(),
    )
    return rows.drop_nulls()


@extends("liquidity_events", name="comet", fingerprint="3abfa1a9", events="POOL")
def liquidity(events: pl.DataFrame, operation_events: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each deposit or withdrawal. An exit's shares come from the burn before it."""
    name, call = pl.col("raw_event_name"), ["operation_id", "contract_id", "raw_event_name", "provider"]
    is_add = name.is_in(["join_pool", "deposit"])
    if (events := _named(events, "join_pool", "exit_pool", "deposit", "withdraw")).is_empty():
        return events
    legs = events.with_columns(
        provider=value().field("caller").address(),
        token=pl.when(is_add).then(value().field("token_in").address()).otherwise(value().field("token_out").address()),
        amount=pl.when(is_add)
        .then(value().field("token_amount_in").i128())
        .otherwise(value().field("token_amount_out").i128())
        .cast(pl.String),
        shares=pl.when(name == "withdraw").then(value().field("pool_amount_in").i128().cast(pl.String)),
    ).drop_nulls(["provider", "token", "amount"])
    # A join or an exit has an event for each token, so a token's second event belongs to a second action.
    action = pl.when(name.str.ends_with("_pool")).then(pl.col("token").cum_count().over(*call, "token"))
    rows = (
        legs.with_columns(action=pl.coalesce(action, "position"))
        .group_by(*call, "action")
        .agg(pl.first("event_id", "position", "shares"), tokens="token", amounts="amount")
    )
    burns = token_moves(operation_events).filter(kind="burn")
    burns = burns.select("operation_id", "position", contract_id="token", burned="amount")
    return spread(nearest(rows, burns, "backward", "contract_id")).with_columns(
        _PROTOCOL, event_kind=kind_of(is_add), shares=pl.when(name == "exit_pool").then("burned").otherwise("shares")
    )


@extends("reserve_updates", name="comet", fingerprint="fcccba6e", events="POOL")
def reserves(events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Returns the reserves that each action stored, since no event tells them. They are in a Map by token."""
    actions = _named(events, "swap", "join_pool", "exit_pool", "deposit", "withdraw")
    actions = actions.select("event_id", "operation_id", "contract_id", _PROTOCOL)
    records = written_by_pools(actions, operation_changes, key().item(0).symbol() == "AllRecordData")
    tokens, amounts = pl.col("tokens"), pl.col("amounts")
    rows = actions.join(records, on=["operation_id", "contract_id"]).with_columns(
        tokens=value().each_key(Value.address),
        amounts=value().each_value(lambda record: record.field("balance").i128().cast(pl.String)),
    )
    has_no_null = pl.concat_list(tokens, amounts).list.drop_nulls().list.len() == 2 * tokens.list.len()
    return spread(rows.filter(tokens.list.len() >= 2, has_no_null))


@hookimpl
def extend_tables() -> list[Extension]:
    return [swaps, liquidity, reserves]
