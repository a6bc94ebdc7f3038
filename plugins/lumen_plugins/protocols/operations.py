"""Finds what a pool's event leaves out, in the other events and the storage changes of the same operation.

A *flow* is what a pool gained of one token, as signed decimal text. It is negative if the pool paid.
"""

from collections.abc import Callable
from typing import Literal

import polars as pl

from lumen_etl.plugin import Value, key, value
from lumen_plugins.token_events import NAMES, fungible_moves

_POOL_CALL = ["operation_id", "contract_id"]


def token_moves(operation_events: pl.DataFrame) -> pl.DataFrame:
    """Returns the operation's token movements, with `token`, `kind`, `from_addr`, `to_addr` and `amount`.

    The amount is text, so that it can be joined with a u128.
    """
    moves = fungible_moves(operation_events.filter(pl.col("event_name").is_in(NAMES)))
    columns = "operation_id", "position", "kind", "from_addr", "to_addr"
    return moves.select(*columns, pl.col("amount").cast(pl.String), token="contract_id")


def nearest(rows: pl.DataFrame, others: pl.DataFrame, side: Literal["backward", "forward"], *by: str) -> pl.DataFrame:
    """Adds the columns of the closest of `others` on that side, in the same operation and equal in `by`."""
    return rows.sort("position").join_asof(
        others.sort("position"), on="position", by=["operation_id", *by], strategy=side, check_sortedness=False
    )


def with_stored(
    rows: pl.DataFrame, operation_changes: pl.DataFrame, **addresses: Callable[[Value], Value]
) -> pl.DataFrame:
    """Adds addresses from the pool's own instance storage, which are null unless the operation wrote the instance."""
    instances = (
        operation_changes.filter(key().is_instance_key())
        .join(rows, on=_POOL_CALL, how="semi", maintain_order="left")
        .with_columns(storage=value().storage().raw)
        .select(*_POOL_CALL, **{name: find(Value(pl.col("storage"))).address() for name, find in addresses.items()})
    )
    return rows.join(instances.unique(_POOL_CALL, keep="last"), on=_POOL_CALL, how="left")


def written_by_pools(rows: pl.DataFrame, operation_changes: pl.DataFrame, is_wanted: pl.Expr) -> pl.DataFrame:
    """Returns the `value` that each row's operation last gave an entry of its pool for which `is_wanted` is true."""
    written = operation_changes.join(rows, on=_POOL_CALL, how="semi", maintain_order="left").filter(is_wanted)
    return written.select(*_POOL_CALL, "value").unique(_POOL_CALL, keep="last")


def instances_of(rows: pl.DataFrame, operation_changes: pl.DataFrame) -> pl.DataFrame:
    """Returns the instance `storage` of each row's pool, for the operations that wrote the instance."""
    instances = written_by_pools(rows, operation_changes, key().is_instance_key())
    return instances.select(*_POOL_CALL, storage=value().storage().raw)


def from_share_token(rows: pl.DataFrame, moves: pl.DataFrame, column: str, *by: str) -> pl.DataFrame:
    """Adds `column` from the mint or burn of the pool's shares that comes before each row and equals it in `by`.

    Any contract in the operation can emit such an event. So only the row's `share_token` is trusted. Where that is
    not known, the pool's own `tokens` are ruled out, and the column is null unless all the other events agree.
    """
    pools = rows.select("event_id", "operation_id", "position", "share_token", "tokens", *by)
    token, share_token = pl.col("token"), pl.col("share_token")
    # A move belongs to the first row after it that it fits, since an operation can hold several actions.
    found = (
        moves.select("operation_id", "token", column, *by, moved_at="position")
        .join(pools, on=["operation_id", *by])
        .filter(
            pl.col("moved_at") < pl.col("position"),
            pl.coalesce(token == share_token, ~pl.col("tokens").list.contains(token)),
        )
        .filter(pl.col("position") == pl.col("position").min().over("operation_id", "moved_at"))
        .select("event_id", column)
        .unique()
    )
    return rows.join(found.unique("event_id", keep="none"), on="event_id", how="left")


def with_pool_tokens(
    rows: pl.DataFrame,
    operation_events: pl.DataFrame,
    operation_changes: pl.DataFrame,
    stored: Callable[[Value], tuple[Value, Value]],
) -> pl.DataFrame:
    """Adds `token_a` and `token_b` to rows with `flow_a` and `flow_b`: what the pool gained, as signed text.

    `stored` finds them in the pool's instance storage. Failing that, they are the tokens that moved those amounts.
    The real token's event is then among the candidates, so a forged one can only leave the answer in doubt.
    """
    rows = with_stored(
        rows, operation_changes, token_a=lambda storage: stored(storage)[0], token_b=lambda storage: stored(storage)[1]
    )
    if not rows["token_a"].has_nulls() and not rows["token_b"].has_nulls():
        return rows
    # A pool need not move an amount of 0, so such an event could be anyone's.
    moves = token_moves(operation_events).filter(pl.col("amount") != "0")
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
    """Adds `flow_a` and `flow_b` to liquidity rows: their amounts, which are negative for a withdrawal."""
    sign = pl.when(pl.col("event_kind") == "add").then(pl.lit("")).otherwise(pl.lit("-"))
    return rows.with_columns((sign + pl.col(f"amount_{side}").cast(pl.String)).alias(f"flow_{side}") for side in "ab")


def as_swaps(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds the columns of `swaps` to rows with flows and tokens `a` and `b`. The token that flowed in was sold."""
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


def one_row_per_pool(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each address in the list column `pool`."""
    return rows.filter(pl.col("pool").list.len() > 0).explode("pool").drop_nulls("pool")


def json_array(texts: pl.Expr) -> pl.Expr:
    """Returns a list of texts as a JSON array. They must be addresses or digits, which need no escaping."""
    return '["' + texts.list.join('","') + '"]'


def kind_of(is_add: pl.Expr) -> pl.Expr:
    """Returns the `event_kind` of a liquidity row: `add` or `remove`."""
    return pl.when(is_add).then(pl.lit("add")).otherwise(pl.lit("remove"))
