"""Reads Phoenix's events. Its older pools emit an event for each field, and its newer ones a single map."""

from collections.abc import Callable, Mapping
from typing import cast

import polars as pl

from lumen_etl.plugin import Extension, Value, extends, hookimpl, key, seeds, topic, topic_count, value
from lumen_plugins.pairs import comes_before
from lumen_plugins.protocols.operations import (
    from_share_token,
    instances_of,
    one_row_per_pool,
    token_moves,
    with_flows,
    with_pool_tokens,
    with_stored,
    written_by_pools,
)

FACTORY = "CB4SVAWJA6TSRNOJZ7W2AWFW46D5VR4ZMFZKDIKXEINZCZEGZCJZCKMI"
_PROTOCOL = pl.lit("phoenix").alias("protocol")
_PLACE = "event_id", "contract_id", "operation_id", "position"

# This maps a column to the function that reads it, and to its field's names: the older first, the newer last.
Fields = Mapping[str, tuple[Callable[[Value], pl.Expr], tuple[str, ...]]]
_SWAP: Fields = {
    "sender": (Value.address, ("sender",)),
    "sell_token": (Value.address, ("sell_token",)),
    "buy_token": (Value.address, ("buy_token",)),
    "sell_amount": (Value.i128, ("offer_amount",)),
    "buy_amount": (Value.i128, ("return_amount",)),
}
_ADD: Fields = {
    "provider": (Value.address, ("sender",)),
    "token_a": (Value.address, ("token_a",)),
    "token_b": (Value.address, ("token_b",)),
    "amount_a": (Value.i128, ("token_a-amount", "actual_received_a")),
    "amount_b": (Value.i128, ("token_b-amount", "actual_received_b")),
}
_REMOVE: Fields = {
    "provider": (Value.address, ("sender",)),
    "amount_a": (Value.i128, ("return_amount_a",)),
    "amount_b": (Value.i128, ("return_amount_b",)),
    "shares": (Value.i128, ("shares_amount",)),
}


def _actions(events: pl.DataFrame, fields: Fields) -> pl.DataFrame:
    """Returns a row for each swap, deposit or withdrawal that has all the fields. The events must share one name."""
    events = events.with_columns(field=pl.when(topic(0).is_string() & (topic_count() == 2)).then(topic(1).string()))
    field, pool_call = pl.col("field"), ["operation_id", "contract_id"]
    # One operation can use a pool twice, and the number of events varies, so each `sender` opens an action.
    several = (
        events.drop_nulls("field")
        .with_columns(action=(field == "sender").cum_sum().over(pool_call))
        .filter(pl.col("action") > 0)
        .group_by(*pool_call, "action")
        .agg(
            pl.first("event_id", "position"),
            **{name: value().raw.filter(field == spellings[0]).first() for name, (_, spellings) in fields.items()},
        )
    )
    single = events.filter(~topic(0).is_string(), topic_count() == 1)
    if len(single):
        named = {name: value().field(spellings[-1]).raw for name, (_, spellings) in fields.items()}
        several = pl.concat([several, single.select(*_PLACE, **named)], how="diagonal")
    typed = {name: read(Value(pl.col(name))) for name, (read, _) in fields.items()}
    return several.select(*_PLACE, _PROTOCOL, **typed).drop_nulls()


@extends("swaps", name="phoenix", fingerprint="d1292a7b", events="swap")
def swaps(events: pl.DataFrame) -> pl.DataFrame:
    return _actions(events, _SWAP).with_columns(raw_event_name=pl.lit("swap"))


@extends("liquidity_events", name="phoenix_deposits", version=2, fingerprint="c6f4284d", events="provide_liquidity")
def deposits(events: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each deposit. Its shares come from the share token's mint, since the event omits them."""
    rows = _actions(events, _ADD).with_columns(tokens=pl.concat_list("token_a", "token_b"))
    rows = with_stored(rows, operation_changes, share_token=lambda stored: stored.field("CONFIG").field("share_token"))
    minted = token_moves(operation_events).filter(kind="mint").with_columns(provider="to_addr", shares="amount")
    rows = from_share_token(rows, minted, "shares", "provider")
    return rows.with_columns(event_kind=pl.lit("add"), raw_event_name=pl.lit("provide_liquidity"))


@extends("liquidity_events", name="phoenix_withdrawals", version=2, fingerprint="5ddcbeb6", events="withdraw_liquidity")
def withdrawals(events: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each withdrawal. Its tokens come from the rest of the operation."""

    def tokens(storage: Value) -> tuple[Value, Value]:
        return storage.field("CONFIG").field("token_a"), storage.field("CONFIG").field("token_b")

    rows = _actions(events, _REMOVE).with_columns(
        event_kind=pl.lit("remove"), raw_event_name=pl.lit("withdraw_liquidity")
    )
    return with_pool_tokens(with_flows(rows), operation_events, operation_changes, tokens)


@extends(
    "reserve_updates",
    name="phoenix",
    fingerprint="a5001e46",
    events=["swap", "provide_liquidity", "withdraw_liquidity"],
)
def reserves(events: pl.DataFrame, operation_events: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Returns the reserves that each action stored, since no event tells them.

    They are under the u32 keys 1 and 2: as entries of their own, or in the instance of a stable pool. A pool's tokens
    are in the order of their addresses.
    """
    sold, bought, pool_call = pl.col("sell_token"), pl.col("buy_token"), ["operation_id", "contract_id"]
    actions = []
    if len(swapped := events.filter(event_name="swap")):
        sold_a = comes_before(sold, bought)
        tokens = pl.when(sold_a).then(sold).otherwise(bought), pl.when(sold_a).then(bought).otherwise(sold)
        actions.append(_actions(swapped, _SWAP).with_columns(token_a=tokens[0], token_b=tokens[1]))
    if len(provided := events.filter(event_name="provide_liquidity")):
        actions.append(_actions(provided, _ADD))
    if len(withdrawn := events.filter(event_name="withdraw_liquidity")):
        actions.append(cast(pl.DataFrame, withdrawals.transform(withdrawn, operation_events, operation_changes)))
    rows = pl.concat(part.select(*_PLACE, _PROTOCOL, "token_a", "token_b") for part in actions)
    rows = rows.join(instances_of(rows, operation_changes), on=pool_call, how="left")
    for column, number in (("amount_a", 1), ("amount_b", 2)):
        rows = rows.join(written_by_pools(rows, operation_changes, key().u32() == number), on=pool_call, how="left")
        amount = pl.coalesce(value().i128(), Value(pl.col("storage")).entry(number).i128())
        rows = rows.with_columns(amount.alias(column)).drop("value")
    return rows.drop_nulls(["amount_a", "amount_b"])


@extends("pool_announcements", name="phoenix", fingerprint="0702ebd1", events="create", contracts=FACTORY)
def pools(events: pl.DataFrame) -> pl.DataFrame:
    return events.filter(topic(1).string() == "liquidity_pool").select("event_id", _PROTOCOL, pool=value().address())


@seeds("pools", name="phoenix", contracts=FACTORY)
def listed_pools(changes: pl.DataFrame) -> pl.DataFrame:
    """Returns the factory's Vec of pools. Its key is the u32 2, and early versions kept it in the instance."""
    listed = Value(pl.when(key().u32() == 2).then(value().raw).otherwise(value().storage().entry(2).raw))
    return one_row_per_pool(changes.select("change_id", _PROTOCOL, pool=listed.each(Value.address)))


@hookimpl
def extend_tables() -> list[Extension]:
    return [swaps, deposits, withdrawals, reserves, pools, listed_pools]
