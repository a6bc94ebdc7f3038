"""Defines the bodies of the built-in plugins' routes for the OpenAPI document. The routes build them as dicts."""

from datetime import date, datetime
from typing import Any, Literal

from pydantic import BaseModel

from lumen_etl.plugin.api import Paged


class _OfContract(BaseModel):
    contract_id: str


class _Version(BaseModel):
    ledger: int
    captured_at: datetime
    deleted: bool = False
    archived: bool = False


class StateVersion(_Version):
    storage: Any


class State(_OfContract):
    count: int
    as_of_ledger: int
    versions: list[StateVersion]


class ValueVersion(_Version):
    value: Any


class _Key(BaseModel):
    key_hash: str
    ledger_key_hash: str
    key: Any
    durability: Literal["persistent", "temporary"]
    label: str | None


class DataKey(_Key, ValueVersion):
    as_of_ledger: int


class Data(_OfContract, Paged):
    count: int
    keys: list[DataKey]
    not_indexed: list[dict[str, str]]


class Entry(_OfContract, _Key):
    count: int
    as_of_ledger: int
    versions: list[ValueVersion]


class _TokenFields(_OfContract):
    symbol: str | None
    decimals: int | None
    asset: str | None
    ledger: int


class Token(_TokenFields):
    name: str
    verified: bool
    holders: int | None
    total_balance: str | None
    supply: str | None
    price: float | None
    quote: str | None
    priced_at: datetime | None
    price_ledger: int | None
    unknown: dict[str, str]


class Balance(_TokenFields):
    holder: str
    amount: str | None
    authorized: bool | None
    archived: bool
    as_of_ledger: int


class Balances(Paged):
    data: list[Balance]
    not_indexed: list[dict[str, str]]
    left_out: str | None


class Reserve(BaseModel):
    token: str | None
    amount: str


class Reserves(_OfContract):
    protocol: str
    verified: bool
    ledger: int
    ledger_closed_at: datetime
    reserves: list[Reserve]


class Candle(BaseModel):
    time: datetime
    open: float
    high: float
    low: float
    close: float
    base_volume: str
    quote_volume: str
    trades: int


class Candles(Paged):
    data: list[Candle]
    base: str
    quote: str | None
    resolution: str
    scaled: bool


class _Unit(_OfContract):
    symbol: str | None
    decimals: int | None
    asset: str | None


class Market(_Unit):
    trades: int


class Markets(BaseModel):
    data: list[Market]


class TokenDay(BaseModel):
    day: date
    transfers: int
    volume: str
    minted: str
    burned: str


class TokenDays(Paged):
    data: list[TokenDay]


class _CallTotals(BaseModel):
    calls: int
    failures: int
    fees: str


class FunctionCalls(_CallTotals):
    function: str


class CallDay(_CallTotals):
    day: date


class CallStats(Paged):
    data: list[FunctionCalls]
    days: list[CallDay]


class _Busiest(Paged):
    from_day: date | None
    to_day: date | None


class BusyToken(_Unit):
    name: str | None
    transfers: int
    volume: str


class BusiestTokens(_Busiest):
    data: list[BusyToken]


class BusyPool(_OfContract):
    swaps: int
    base_token: str | None
    quote_token: str | None
    verified: bool


class BusiestPools(_Busiest):
    data: list[BusyPool]


class BusyContract(_OfContract, _CallTotals):
    pass


class BusiestContracts(_Busiest):
    data: list[BusyContract]


class Lifetime(BaseModel):
    entry_type: Literal["instance", "data", "code"]
    durability: Literal["persistent", "temporary"]
    key: Any
    ledger_key_hash: str
    wasm_hash: str | None
    live_until_ledger: int | None
    ledger: int
    status: Literal["live", "expired", "archived", "unknown"]
    ledgers_left: int | None


class Lifetimes(_OfContract, Paged):
    data: list[Lifetime]
    as_of_ledger: int | None
    instance: Lifetime | None
    code: Lifetime | None
    not_indexed: list[Literal["instance", "code"]]


class Activity(_OfContract):
    type: Literal["transfer", "swap", "trade", "signed_call", "call", "fee"]
    ledger: int
    ledger_closed_at: datetime
    tx_hash: str | None
    details: dict[str, Any]


class Activities(Paged):
    data: list[Activity]
    not_indexed: list[str]
