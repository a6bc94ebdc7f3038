"""Serves the daily totals of tokens and of calls, and the lists of the busiest tokens, pools and contracts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Literal

from lumen_etl.plugin.api import (
    ApiExtension,
    ContractId,
    Listing,
    Parameters,
    Row,
    TableReader,
    TimeBounds,
    clamped,
    route,
    tool,
)
from lumen_plugins.serving import shapes
from lumen_plugins.serving.markets import with_pool_facts
from lumen_plugins.serving.periods import recent_days

_TOKEN_MEASURES, _CALL_MEASURES = ("transfers", "volume", "minted", "burned"), ("calls", "failures", "fees")
_MAX_FUNCTIONS = 200


class DayRange(TimeBounds):
    limit: Annotated[int, clamped(2_000)] = 365
    """The most days to give. They are the newest that have anything."""


class Busiest(Parameters):
    days: Annotated[int, clamped(31)] = 2
    """How many UTC days to count, ending with the newest one indexed, which may have only begun."""
    limit: Annotated[int, clamped(100)] = 10


def _pick(row: Row, names: Sequence[str]) -> Row:
    return {name: row.get(name) for name in names}


def _day(start: datetime) -> str:
    return start.date().isoformat()


def _days(reader: TableReader, table: str, contract: str, days: DayRange, measures: Sequence[str]) -> Listing:
    """Returns a contract's totals in a daily rollup, oldest first."""
    since = days.since and days.since.replace(hour=0, minute=0, second=0, microsecond=0)
    until = days.until and days.until.replace(hour=23, minute=59, second=59, microsecond=0)
    coverage = reader.coverage(table, contract, since=since, until=until)
    totals = reader.totals(table, every="day", since=since, until=until, limit=days.limit, contract_id=contract)
    return Listing([{"day": _day(row["bucket"])} | _pick(row, measures) for row in reversed(totals)], None, coverage)


def token_days(reader: TableReader, contract: str, days: DayRange) -> Listing:
    """Returns the token's transfers, volume, mints and burns for each day that has any, oldest first."""
    return _days(reader, "token_stats", contract, days, _TOKEN_MEASURES)


def call_totals(reader: TableReader, contract: str, days: DayRange) -> Listing:
    """Returns the contract's calls by function, with the most first. `extra["days"]` has the same calls by day."""
    by_day = _days(reader, "call_stats", contract, days, _CALL_MEASURES)
    if not by_day.rows:
        return replace(by_day, extra={"days": []})
    since, until = (datetime.fromisoformat(by_day.rows[end]["day"]) for end in (0, -1))
    totals = reader.totals(
        "call_stats",
        by=["function"],
        since=since,
        until=until,
        largest="calls",
        limit=_MAX_FUNCTIONS,
        contract_id=contract,
    )
    return replace(
        by_day, rows=[_pick(row, ["function", *_CALL_MEASURES]) for row in totals], extra={"days": by_day.rows}
    )


def _busiest(reader: TableReader, table: str, measure: str, query: Busiest) -> Listing:
    """Returns the totals of the contracts that have the most of a measure in a rollup's newest days."""
    if not (days := recent_days(reader, query.days, table)):
        return Listing([], None, reader.coverage(table), {"from_day": None, "to_day": None})
    coverage = reader.coverage(table, since=days[0])
    totals = reader.totals(table, by=["contract_id"], since=days[0], largest=measure, limit=query.limit)
    rows = [row for row in totals if row[measure]]
    return Listing(rows, None, coverage, {"from_day": _day(days[0]), "to_day": _day(days[1])})


def busiest_tokens(reader: TableReader, query: Busiest) -> Listing:
    """Returns the tokens with the most transfers."""
    listing = _busiest(reader, "token_stats", "transfers", query)
    known = reader.tokens(row["contract_id"] for row in listing.rows)
    rows = [
        _pick(row, ["contract_id", "transfers", "volume"])
        | _pick(known.get(row["contract_id"], {}), ["name", "symbol", "decimals", "asset"])
        for row in listing.rows
    ]
    return replace(listing, rows=rows)


def busiest_pools(reader: TableReader, query: Busiest) -> Listing:
    """Returns the pools with the most swaps that are not dust, each with the pair that it traded most."""
    listing = _busiest(reader, "swap_candles", "trades", query)
    if not listing.rows:
        return listing
    by_pair = reader.totals(
        "swap_candles",
        by=["contract_id", "base_token", "quote_token"],
        since=datetime.fromisoformat(listing.extra["from_day"]),
        largest="trades",
        contract_id=[row["contract_id"] for row in listing.rows],
    )
    main_pairs = {row["contract_id"]: row for row in reversed(with_pool_facts(reader, by_pair))}
    rows = [
        {"contract_id": row["contract_id"], "swaps": row["trades"]}
        | _pick(main_pairs.get(row["contract_id"], {}), ["base_token", "quote_token", "verified"])
        for row in listing.rows
    ]
    return replace(listing, rows=rows)


def busiest_contracts(reader: TableReader, query: Busiest) -> Listing:
    """Returns the contracts with the most calls."""
    listing = _busiest(reader, "call_stats", "calls", query)
    return replace(listing, rows=[_pick(row, ["contract_id", *_CALL_MEASURES]) for row in listing.rows])


@route("/tokens/<contract_id>/stats", parameters=DayRange, response=shapes.TokenDays, tag="Statistics")
def _token_route(reader: TableReader, days: DayRange, contract_id: str) -> Listing:
    """A token's transfers, volume, mints and burns, by day."""
    return token_days(reader, contract_id, days)


@route("/contracts/<contract_id>/call-stats", parameters=DayRange, response=shapes.CallStats, tag="Statistics")
def _calls_route(reader: TableReader, days: DayRange, contract_id: str) -> Listing:
    """A contract's calls, failures and fees, by function and by day."""
    return call_totals(reader, contract_id, days)


class _DayArguments(DayRange):
    contract_id: ContractId


@tool(_DayArguments)
def get_token_stats(reader: TableReader, arguments: _DayArguments) -> Row:
    """A token's transfers, volume, mints and burns, by day."""
    listing = token_days(reader, arguments.contract_id, arguments)
    return {"days": listing.rows} | listing.completeness()


@tool(_DayArguments)
def get_call_stats(reader: TableReader, arguments: _DayArguments) -> Row:
    """A contract's calls, failures and fees, by function and by day."""
    listing = call_totals(reader, arguments.contract_id, arguments)
    return {"functions": listing.rows} | listing.extra | listing.completeness()


_BUSIEST: dict[str, Callable[[TableReader, Busiest], Listing]] = {
    "tokens": busiest_tokens,
    "pools": busiest_pools,
    "contracts": busiest_contracts,
}


class _BusiestArguments(Busiest):
    kind: Literal["tokens", "pools", "contracts"]


@tool(_BusiestArguments)
def list_busiest(reader: TableReader, arguments: _BusiestArguments) -> Row:
    """The tokens with the most transfers, the pools with the most swaps, or the contracts with the most calls."""
    listing = _BUSIEST[arguments.kind](reader, arguments)
    return {arguments.kind: listing.rows} | listing.extra | listing.completeness()


EXTENSIONS: list[ApiExtension] = [
    _token_route,
    _calls_route,
    route("/busiest/tokens", parameters=Busiest, response=shapes.BusiestTokens, tag="Statistics")(busiest_tokens),
    route("/busiest/pools", parameters=Busiest, response=shapes.BusiestPools, tag="Statistics")(busiest_pools),
    route("/busiest/contracts", parameters=Busiest, response=shapes.BusiestContracts, tag="Statistics")(
        busiest_contracts
    ),
    get_token_stats,
    get_call_stats,
    list_busiest,
]
