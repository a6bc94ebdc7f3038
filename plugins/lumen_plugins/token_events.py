"""Reads token events. Fungible tokens and NFTs use the same topics, so this tells them apart by the events' data."""

import polars as pl

from lumen_etl.plugin import Network, topic, topic_count, value

NAMES = ("transfer", "mint", "burn", "clawback")
_MAX_ID_CHARS = 200  # A contract can make a compound id of any length, but it must fit in an index.

_BARE_ID = pl.coalesce(value().u32().cast(pl.UInt64), value().u64()).cast(pl.String)
_ID_FIELD, _AMOUNT_FIELD = value().field("token_id"), value().field("amount")
MAY_MOVE_NFT = _ID_FIELD.exists() | _BARE_ID.is_not_null()


def fungible_moves(events: pl.DataFrame) -> pl.DataFrame:
    """Returns the events that have an i128, bare or under `amount`, adding `kind`, `from_addr`, `to_addr`, `amount`."""
    amounts = events.with_columns(amount=pl.coalesce(value().i128(), _AMOUNT_FIELD.i128()), is_nft=_ID_FIELD.exists())
    return _with_parties(amounts.filter(pl.col("amount").is_not_null() & ~pl.col("is_nft")))


def nft_moves(events: pl.DataFrame) -> pl.DataFrame:
    """Returns the events that move an NFT, adding `kind`, `from_addr`, `to_addr`, `token_id` and `is_guess`.

    Such an event has a `token_id` and no `amount`. A bare u32 or u64 is also taken for an id, which is only a guess.
    """
    named = pl.when(~_AMOUNT_FIELD.exists()).then(pl.coalesce(_ID_FIELD.text(), _ID_FIELD.json()))
    ids = events.with_columns(token_id=pl.coalesce(named, _BARE_ID), is_guess=_BARE_ID.is_not_null())
    ids = ids.filter(pl.col("token_id").str.len_chars() <= _MAX_ID_CHARS, pl.col("token_id") != "null")
    return _with_parties(ids).filter(pl.col("kind") != "clawback")


def _with_parties(events: pl.DataFrame) -> pl.DataFrame:
    """Keeps the events whose topics are those of a token's move, and adds `kind`, `from_addr` and `to_addr`."""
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
    """Returns the asset that the column `claim` names, or null unless the contract's address derives from it.

    Any contract can name an asset, so the name alone proves nothing.
    """
    assets = frame[claim].drop_nulls().unique()
    contracts = pl.Series([network.asset_contract(asset) for asset in assets.to_list()], dtype=pl.String)
    return pl.when(pl.col(claim).replace_strict(assets, contracts, default=None) == pl.col("contract_id")).then(claim)
