"""Builds the tables of non-fungible tokens (SEP-50 and OpenZeppelin): their events, and who owns each."""

from typing import TYPE_CHECKING, Any

import polars as pl

from lumen_etl.plugin import (
    Address,
    AppendTable,
    Boolean,
    Extension,
    Integer,
    LatestTable,
    Query,
    Text,
    extends,
    hookimpl,
    latest,
    table,
    topic,
    topic_count,
    value,
)
from lumen_plugins.token_events import MAY_MOVE_NFT, nft_moves

if TYPE_CHECKING:
    from apiflask import APIBlueprint

    from lumen_etl.plugin.api import ApiExtension

# The limit is for all of an operation's consecutive mints together, so that more events do not multiply it.
MAX_IDS_PER_OPERATION = 256
# This collection is older than the standard, and has event shapes of its own.
_PRE_STANDARD = "CDA5FGE4LZP4S45LP6AJLWMLKWHVWMKFSIKVYEBSIYOB25NWLKCLL7RY"
_NO_ROWS = pl.DataFrame(
    schema=["event_id", "event_kind", "from_addr", "to_addr", "token_id", "first_token_id", "last_token_id", "is_guess"]
)


@table(
    fingerprint="536afa00",
    events=["transfer", "mint", "burn"],
    columns=[
        Text("event_kind", "`mint`, `transfer` or `burn`."),
        Address("from_addr", "Null for a mint."),
        Address("to_addr", "The owner from then on. Null for a burn."),
        Text("token_id", "JSON text if it is compound, and `FIRST-LAST` for a range too long for a row each."),
        Integer("first_token_id", "The start of such a range."),
        Integer("last_token_id", "Its end, included."),
        Boolean("is_guess", "The event has a bare u32 or u64, which is taken for an id and not for an amount."),
    ],
    key="token_id",
    indexes=["from_addr", "to_addr", "token_id"],
    needs_state=False,
)
def nft_events(events: pl.DataFrame) -> pl.DataFrame:
    """One row for each mint, transfer or burn of an NFT."""
    if (events := events.filter(MAY_MOVE_NFT)).is_empty():  # Nearly every such event is a fungible token's.
        return _NO_ROWS
    return nft_moves(events).with_columns(event_kind="kind", first_token_id=None, last_token_id=None)


@extends("nft_events", fingerprint="b44e7999", events="consecutive_mint")
def consecutive_mints(events: pl.DataFrame, operation_events: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each NFT that is minted as part of a range.

    If an operation mints more than MAX_IDS_PER_OPERATION, each of its ranges gets a single row instead.
    """
    first, last = pl.col("first"), pl.col("last")
    ranges = (
        operation_events.filter(topic(0).symbol() == "consecutive_mint", topic_count() == 2)
        .select(
            "event_id",
            "operation_id",
            event_kind=pl.lit("mint"),
            to_addr=topic(1).address(),
            first=pl.coalesce(value().item(0).u32(), value().field("from_token_id").u32()).cast(pl.Int64),
            last=pl.coalesce(value().item(1).u32(), value().field("to_token_id").u32()).cast(pl.Int64),
            is_guess=False,
        )
        .filter(first <= last, pl.col("to_addr").is_not_null())
        .with_columns(is_short=(last - first + 1).sum().over("operation_id") <= MAX_IDS_PER_OPERATION)
        .join(events, on="event_id", how="semi")
    )
    each = ranges.filter("is_short").with_columns(token_id=pl.int_ranges(first, last + 1).cast(pl.List(pl.String)))
    whole = ranges.filter(~pl.col("is_short")).with_columns(
        token_id=pl.format("{}-{}", first, last), first_token_id=first, last_token_id=last
    )
    return pl.concat([each.explode("token_id"), whole], how="diagonal")


@extends("nft_events", fingerprint="6e11d155", events="Mint", contracts=_PRE_STANDARD)
def pre_standard_mints(events: pl.DataFrame) -> pl.DataFrame:
    """Returns the collection's `Mint` events, with `[to, i128]`. From another contract, that could be an amount."""
    return events.select(
        "event_id",
        event_kind=pl.lit("mint"),
        to_addr=value().item(0).address(),
        token_id=value().item(1).i128().cast(pl.String),
        is_guess=False,
    ).drop_nulls()


@extends("nft_events", fingerprint="49daa5d5", events="Transfer", contracts=_PRE_STANDARD)
def pre_standard_transfers(events: pl.DataFrame) -> pl.DataFrame:
    """Returns the collection's `Transfer` events, with `[from, to, i128]`."""
    return events.select(
        "event_id",
        event_kind=pl.lit("transfer"),
        from_addr=value().item(0).address(),
        to_addr=value().item(1).address(),
        token_id=value().item(2).i128().cast(pl.String),
        is_guess=False,
    ).drop_nulls()


@hookimpl
def register_tables() -> list[AppendTable | LatestTable]:
    owners = latest(
        "nft_owners",
        of=nft_events,
        key=["contract_id", "token_id"],
        indexes=[("to_addr", "ledger"), ("contract_id", "ledger"), ("contract_id", "last_token_id")],
        description="The newest event of each NFT: `to_addr` is its owner, or null once it is burned.",
    )
    return [nft_events, owners]


@hookimpl
def extend_tables() -> list[Extension]:
    return [consecutive_mints, pre_standard_mints, pre_standard_transfers]


@hookimpl
def register_routes(routes: "APIBlueprint", query: Query) -> None:
    from apiflask import abort

    @routes.get("/contracts/<contract_id>/nfts/<token_id>/owner")
    def nft_owner(contract_id: str, token_id: str) -> dict[str, Any]:
        """An NFT's owner as of its newest indexed event, which may be the mint of a whole range."""
        number = int(token_id) if token_id.isascii() and token_id.isdecimal() and len(token_id) <= 10 else -1
        rows = query(
            """select to_addr as owner, ledger, event_id from nft_owners
               where contract_id = %s and (token_id = %s or %s between first_token_id and last_token_id)
               order by event_id desc limit 1""",
            contract_id,
            token_id,
            number,
        )
        return {"contract_id": contract_id, "token_id": token_id, **rows[0]} if rows else abort(404, "no such NFT")


@hookimpl
def extend_api() -> "list[ApiExtension]":
    from lumen_plugins.serving.nfts import EXTENSIONS
    from lumen_plugins.serving.pages.nfts import PANELS

    return [*EXTENSIONS, *PANELS]
