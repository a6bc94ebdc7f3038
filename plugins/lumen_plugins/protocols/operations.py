"""Finds what a pool's event leaves out in the rest of its operation."""

from collections.abc import Callable
from typing import Literal

import polars as pl

from lumen_etl.plugin import Value, key, value
from lumen_plugins.token_events import NAMES, fungible_moves

_POOL_CALL = ["operation_id", "contract_id"]


def token_moves(operation_events: pl.DataFrame) -> pl.DataFrame:
    """`token`, `kind`, `from_addr`, `to_addr` and `amount`, as text so that it joins with a u128."""
    moves = fungible_moves(operation_events.filter(pl.col("event_name").is_in(NAMES)))
    columns = "operation_id", "position", "kind", "from_addr", "to_addr"
    return moves.select(*columns, pl.col("amount").cast(pl.String), token="contract_id")


def nearest(rows: pl.DataFrame, others: pl.DataFrame, side: Literal["backward", "forward"], *by: str) -> pl.DataFrame:
    """Adds the columns of the closest of `others` on that side, in the same operation and equal in `by`."""
    return rows.sort("position").join_asof(
        others.sort("position"), on="position", by=["operation_id", *by], strategy=side, check_sortedness=False
    )


def with_pool_tokens(
    rows: pl.DataFrame,
    operation_events: pl.DataFrame,
    operation_changes: pl.DataFrame,
    stored: Callable[[Value], tuple[Value, Value]],
) -> pl.DataFrame:
    """Adds `token_a` and `token_b` to rows with `flow_a` and `flow_b`: what the pool gained, as signed text.

    `stored` finds them in the pool's instance storage. Failing that, they are the tokens that moved those amounts.
    """
    first, second = stored(Value(pl.col("storage")))
    instances = (
        operation_changes.filter(key().is_instance_key())
        .join(rows, on=_POOL_CALL, how="semi")
        .with_columns(storage=value().storage().raw)
        .select(*_POOL_CALL, token_a=first.address(), token_b=second.address())
    )
    rows = rows.join(instances.unique(_POOL_CALL, keep="last"), on=_POOL_CALL, how="left")
    if not rows["token_a"].has_nulls() and not rows["token_b"].has_nulls():
        return rows
    moves = token_moves(operation_events)
    flows = pl.concat(
        [
            moves.select("operation_id", "token", contract_id="to_addr", flow="amount"),
            moves.select("operation_id", "token", contract_id="from_addr", flow="-" + pl.col("amount")),
        ]
    ).filter(pl.col("token") != pl.col("contract_id"))
    certain = flows.unique().filter(pl.len().over(*_POOL_CALL, "flow") == 1)
    for side in "ab":
        moved = certain.rename({"flow": f"flow_{side}"})
        rows = rows.join(moved, on=[*_POOL_CALL, f"flow_{side}"], how="left")
        rows = rows.with_columns(pl.coalesce(f"token_{side}", "token").alias(f"token_{side}")).drop("token")
    return rows


def with_flows(rows: pl.DataFrame) -> pl.DataFrame:
    """`flow_a` and `flow_b` for liquidity rows."""
    sign = pl.when(pl.col("event_kind") == "add").then(pl.lit("")).otherwise(pl.lit("-"))
    return rows.with_columns((sign + pl.col(f"amount_{side}").cast(pl.String)).alias(f"flow_{side}") for side in "ab")


def as_swaps(rows: pl.DataFrame) -> pl.DataFrame:
    """From `flow_` and `token_` columns, of which the positive side was sold."""
    sold_a = pl.col("flow_a").str.contains("^[1-9]")

    def pick(prefix: str, if_sold_a: str, otherwise: str) -> pl.Expr:
        return pl.when(sold_a).then(prefix + if_sold_a).otherwise(prefix + otherwise)

    return rows.with_columns(
        sell_token=pick("token_", "a", "b"),
        buy_token=pick("token_", "b", "a"),
        sell_amount=pick("flow_", "a", "b"),
        buy_amount=pick("flow_", "b", "a").str.strip_prefix("-"),
    )


def spread(rows: pl.DataFrame) -> pl.DataFrame:
    """Lays the lists `tokens` and `amounts` out as the columns of `liquidity_events`."""

    def columns(one: str, many: str) -> list[pl.Expr]:
        items = pl.col(many).cast(pl.List(pl.String))
        return [
            items.list.get(0, null_on_oob=True).alias(f"{one}_a"),
            items.list.get(1, null_on_oob=True).alias(f"{one}_b"),
            pl.when(items.list.len() > 2).then(json_array(items.list.slice(2))).alias(f"extra_{many}"),
        ]

    return rows.with_columns(*columns("token", "tokens"), *columns("amount", "amounts"))


def json_array(texts: pl.Expr) -> pl.Expr:
    """Of addresses or digits, which need no escaping."""
    return '["' + texts.list.join('","') + '"]'


def kind_of(is_add: pl.Expr) -> pl.Expr:
    return pl.when(is_add).then(pl.lit("add")).otherwise(pl.lit("remove"))
