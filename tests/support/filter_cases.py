"""A chain with rows in every table, and a case for each filter of each table, with the SQL that it means."""

import base64
import json
import random
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

import polars as pl
from psycopg.types.json import Jsonb
from stellar_sdk import MuxedAccount
from stellar_sdk import scval as sdk

from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.plugin import (
    Address,
    Amount,
    Boolean,
    Bytes,
    Float,
    Integer,
    Json,
    Text,
    Timestamp,
    extends,
    latest,
    table,
    topic,
    value,
    view,
)
from lumen_etl.testing import Chain, contract, event, instance, transaction, transfer, write
from lumen_etl.testing.economy import USERS, XLM
from lumen_etl.testing.showcase import BADGES, COIN, DEPLOYED_AT, PAIR, Showcase

FIRST, LOADED, LAST = 10, 54, 90
SHOPS = [contract(f"shop {number}") for number in range(5)]
PEOPLE = USERS[:6]
MUXED = MuxedAccount(PEOPLE[0], 1).account_muxed
_RANGED = {"amount", "integer", "float", "timestamp", "ledger"}
_SHORT_NAMES = {"from_addr": "from", "to_addr": "to", "event_kind": "kind"}


@table(
    events="sale",
    columns=[
        Integer("line"),
        Text("order"),
        Text("cursor"),
        Address("buyer"),
        Amount("price"),
        Float("share"),
        Boolean("is_gift"),
        Timestamp("due_at"),
        Json("note"),
        Bytes("receipt"),
    ],
    key="line",
    indexes=["buyer"],
)
def sales(events):
    """Every type of column, two that are named like parameters, and three rows for each event."""
    line, ledger = pl.col("line"), pl.col("ledger")
    return events.join(pl.DataFrame({"line": [1, 2, 10]}), how="cross").with_columns(
        order=(ledger % 3).cast(pl.String),
        cursor=pl.when(line > 1).then(line.cast(pl.String)),
        buyer=topic(1).address(),
        price=value().i128(),
        share=ledger / 7 + line,
        is_gift=(ledger + line) % 2 == 0,
        due_at=pl.col("ledger_closed_at") + pl.duration(milliseconds=line),
        note=topic(2).json(),
        receipt=topic(1).raw,
    )


@extends("liquidity_events", events="sale")
def deposits(events):
    amount, who = value().i128(), topic(1).address()
    return events.select(
        "event_id",
        protocol=pl.lit("shop"),
        event_kind=pl.when(pl.col("ledger") % 3 == 0).then(pl.lit("add")).otherwise(pl.lit("remove")),
        **dict.fromkeys(["provider", "token_a", "token_b"], who),
        **dict.fromkeys(["amount_a", "amount_b", "shares"], amount),
        **dict.fromkeys(["extra_tokens", "extra_amounts"], topic(2).json()),
        raw_event_name="event_name",
    )


@extends("pool_announcements", events="sale")
def openings(events):
    opened = events.filter(pl.col("contract_id") != SHOPS[0])
    return opened.select("event_id", protocol=pl.lit("shop"), pool="contract_id", tokens=topic(2).json())


def catalog():
    last_sales = latest("last_sales", of=sales, key=["line", "receipt", "is_gift"], indexes=["price"])
    late = "select * from sales where line > 1"
    late_sales = view("late_sales", late, of=sales, columns=sales.columns, key=["ledger", "position", "line"])
    built_in = [item for plugin in load_plugins(None) for item in plugin.declarations]
    return Catalog([*built_in, sales, last_sales, late_sales, deposits, openings])


def busy_chain():
    """Each ledger changes some of the keys of every latest table, and none is ever removed."""
    chain, showcase, rng = Chain(FIRST), Showcase(), random.Random(1)
    chain.close(*showcase.transactions(DEPLOYED_AT))
    for ledger in range(FIRST + 1, LAST + 1):
        shop, (payer, payee) = rng.choice(SHOPS), rng.sample(PEOPLE, 2)
        note = rng.choice([None, "gift", sdk.to_uint32(5), 5, ["a", True], {"size": 2}])
        paid = {"amount": ledger, "to_muxed_id": sdk.to_uint64(ledger % 2)}
        metadata = {"METADATA": {"decimal": sdk.to_uint32(ledger % 4), "name": f"N {ledger}", "symbol": "S S"}}
        pair_tokens = {sdk.to_uint32(side): contract(f"token {ledger % (3 + side)}") for side in (0, 1)}
        reserves = {"new_reserve_0": ledger, "new_reserve_1": ledger % 4}
        chain.close(
            *showcase.transactions(ledger),
            transaction(
                event(shop, ["sale", payer, note], rng.choice([ledger, 2**100 + ledger, -ledger])),
                instance(shop, b"\1" * 32, metadata),
                write(shop, ["Balance", payer], {"amount": ledger % 9, "authorized": ledger % 2 == 0}),
                write(shop, note, ledger, temporary=ledger % 2 == 0),
            ),
            instance(contract(f"pair {ledger % 7}"), b"\2" * 32, pair_tokens),
            event(contract(f"pair {ledger % 7}"), [sdk.to_string("SoroswapPair"), "sync"], reserves),
            event(shop, ["update_reserves"], [ledger, ledger % 5, ledger % 3]),
            event(XLM, ["transfer", payer, PEOPLE[ledger % 3], sdk.to_string("native")], paid),
            rng.choice(
                [
                    event(BADGES, ["transfer", payer, payee], {"token_id": sdk.to_uint32(ledger % 8)}),
                    event(BADGES, ["consecutive_mint", payee], range_of_ids(1000 * (ledger % 3 + 1))),
                    transfer(COIN, payer, payee, ledger),
                ]
            ),
        )
    return chain


def range_of_ids(first):
    return {"from_token_id": sdk.to_uint32(first), "to_token_id": sdk.to_uint32(first + 900)}


class Case(NamedTuple):
    wanted: dict
    """Each filter's value or list of values, as text."""
    sql: str
    parameters: list


def as_text(stored, kind):
    if kind in ("json", "decoded"):
        return json.dumps(stored)
    if isinstance(stored, list):
        return json.dumps([as_text(item, "bytes") for item in stored])
    if isinstance(stored, bytes):
        return base64.b64encode(stored).decode()
    if isinstance(stored, datetime):
        return stored.isoformat()
    return format(stored, "f") if isinstance(stored, Decimal) else json.dumps(stored).strip('"')


def cases_of(site, described):
    """`described` is a table as `/v1/tables` has it. The values are drawn from its rows."""
    name, rng = described["name"], random.Random(described["name"])
    rows = site.query(f"select * from {name} order by 1, 2")
    assert len(rows) > 3, name
    kinds = {column["name"]: column["type"] for column in described["columns"]}
    singles = []
    for column, kind in (kinds | ({"created_at": "timestamp"} if name == "events" else {})).items():
        is_json = kind in ("json", "decoded")
        absent = "" if column == "contract_id" else None  # A row of no contract, such as a ledger, has an empty id.
        stored = [row[column] for row in rows if is_json or row[column] != absent] or [_unused(column, kind)]
        own = f"{column}_" if column in ("order", "cursor") else column
        short = _SHORT_NAMES.get(column) or ("token" if column == "contract_id" and "balance" in name else own)
        for spelling, count in ((short, 1), (own, 3)):
            picked = [rng.choice(stored) for _ in range(count)]
            texts = [as_text(one, kind) for one in picked]
            if is_json:  # A filter matches its text as well as what the text means.
                sql, picked = f"coalesce(\"{column}\", 'null')", list(map(Jsonb, picked + texts))
            else:
                sql = f'"{column}"'
            either = " or ".join([f"{sql} = %s"] * len(picked))
            singles.append(Case({spelling: texts if count > 1 else texts[0]}, f"({either})", picked))
            yield singles[-1]
        if kind in _RANGED:
            low, high = sorted(rng.choice(stored) for _ in range(2))
            yield Case({f"min_{column}": as_text(low, kind)}, f'"{column}" >= %s', [low])
            yield Case({f"max_{column}": as_text(high, kind)}, f'"{column}" <= %s', [high])
    for column, ends in (("ledger", ("from_ledger", "to_ledger")), ("ledger_closed_at", ("since", "until"))):
        bounds = sorted(rng.choice(rows)[column] for _ in range(2))
        wanted = {end: as_text(bound, kinds[column]) for end, bound in zip(ends, bounds, strict=True)}
        yield Case(wanted, f"{column} between %s and %s", bounds)
    # Several contracts with each column that has locators, and some pairs at random.
    contracts = next(case for case in singles if isinstance(case.wanted.get("contract_id"), list))
    several = [case for case in singles[1::2] if case is not contracts]
    pairs = [(contracts, case) for case in several if kinds.get(next(iter(case.wanted))) in ("address", "hash")]
    for one, other in [*pairs, *(rng.sample(several, 2) for _ in range(3))]:
        yield Case(one.wanted | other.wanted, f"{one.sql} and {other.sql}", one.parameters + other.parameters)
    yield from _SPECIAL.get(name, ())


def _unused(column, kind):
    by_column = {"asset": "native", "wasm_hash": "0" * 64}
    by_kind = {"address": PAIR, "integer": 1, "amount": Decimal(1), "hash": "0" * 64, "bytes": b"x", "boolean": True}
    return by_column.get(column) or by_kind.get(kind, "x")


_PAYMENT = "event_name = 'transfer' and contract_id = any(%s) and decoded_topics ->> 2 = any(%s)"
_SPECIAL = {
    "events": [
        Case({"topic0": ["sale", "mint"]}, "decoded_topics ->> 0 in ('sale', 'mint')", []),
        Case(
            {"contract_id": SHOPS[:3], "topic1": PEOPLE[:2]},
            "contract_id = any(%s) and decoded_topics ->> 1 = any(%s)",
            [SHOPS[:3], PEOPLE[:2]],
        ),
        Case({"topic2": "5"}, "decoded_topics ->> 2 = '5'", []),
        Case({"topic2": ["null", '["a",true]']}, """decoded_topics -> 2 in ('null', '["a", true]')""", []),
        Case({"contract_id": XLM, "topic3": "native"}, "contract_id = %s and decoded_topics ->> 3 = 'native'", [XLM]),
        Case({"successful_only": "true"}, "in_successful_call", []),
        Case({"contract_id": XLM, "param": json.dumps({"to": PEOPLE[1]})}, _PAYMENT, [[XLM], PEOPLE[1:2]]),
        Case(
            {
                "contract_id": [XLM, COIN],
                "event_name": "transfer",
                "param": [json.dumps({"to": p}) for p in PEOPLE[:2]],
            },
            _PAYMENT,
            [[XLM, COIN], PEOPLE[:2]],
        ),
    ],
    "transfers": [
        Case({"to": MUXED}, "to_addr = %s and to_muxed_id = '1'", [PEOPLE[0]]),
        Case({"to_addr": [MUXED, PEOPLE[1]]}, "to_addr = %s and to_muxed_id = '1' or to_addr = %s", PEOPLE[:2]),
    ],
}
