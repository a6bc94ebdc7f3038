"""Reads token events. Fungible tokens and NFTs use the same topics, so both are told apart here, by their data."""

import polars as pl

from lumen_etl.plugin import Network, topic, topic_count, value

NAMES = ("transfer", "mint", "burn", "clawback")
_MAX_ID_CHARS = 200  # Its emitter chooses a compound id, which must fit in an index.

_BARE_ID = pl.coalesce(value().u32().cast(pl.UInt64), value().u64()).cast(pl.String)
_ID_FIELD, _AMOUNT_FIELD = value().field("token_id"), value().field("amount")


def fungible_moves(events: pl.DataFrame) -> pl.DataFrame:
    """The events with an i128, bare or under `amount`, and their `kind`, `from_addr`, `to_addr` and `amount`."""
    amounts = events.with_columns(amount=pl.coalesce(value().i128(), _AMOUNT_FIELD.i128()), is_nft=_ID_FIELD.exists())
    return _with_parties(amounts.filter(pl.col("amount").is_not_null() & ~pl.col("is_nft")))


def nft_moves(events: pl.DataFrame) -> pl.DataFrame:
    """The events with a `token_id` and no `amount`, or with a bare u32 or u64, which is only a guess."""
    events = events.filter(value().i128().is_null())
    named = pl.when(~_AMOUNT_FIELD.exists()).then(pl.coalesce(_ID_FIELD.text(), _ID_FIELD.json()))
    ids = events.with_columns(token_id=pl.coalesce(named, _BARE_ID), is_guess=_BARE_ID.is_not_null())
    ids = ids.filter(pl.col("token_id").str.len_chars() <= _MAX_ID_CHARS, pl.col("token_id") != "null")
    return _with_parties(ids).filter(pl.col("kind") != "clawback")


def _with_parties(events: pl.DataFrame) -> pl.DataFrame:
    kind, parties, first, second = pl.col("kind"), pl.col("parties"), pl.col("first"), pl.col("second")
    moves = events.with_columns(
        kind=topic(0).symbol(),
        first=topic(1).address(),
        second=topic(2).address(),
        parties=topic_count() - 1 - topic(-1).is_string(),
    ).filter(
        kind.is_in(NAMES) & first.is_not_null(),
        ((parties == 1) & (kind != "transfer")) | ((parties == 2) & (kind != "burn") & second.is_not_null()),
    )
    # Older mints and clawbacks name the admin first, so the holder is the last address.
    holder = pl.coalesce(second, first)
    return moves.with_columns(
        from_addr=pl.when(kind == "transfer").then(first).when(kind != "mint").then(holder),
        to_addr=pl.when(kind.is_in(["transfer", "mint"])).then(holder),
    )


def verified_asset(frame: pl.DataFrame, claim: str, network: Network) -> pl.Expr:
    """Any contract can name an asset. Only the contract whose address derives from it is believed."""
    assets = frame[claim].drop_nulls().unique()
    contracts = pl.Series([network.asset_contract(asset) for asset in assets.to_list()], dtype=pl.String)
    return pl.when(pl.col(claim).replace_strict(assets, contracts, default=None) == pl.col("contract_id")).then(claim)
