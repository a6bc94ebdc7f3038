"""The parts of a filter. Each says one thing twice: in SQL, and as a test of a row that has been read already."""

import json
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lumen_api.filters import json_values
from lumen_api.filters.fields import muxed_id_column
from lumen_api.http.replies import Row
from lumen_etl.chain.addresses import ANY_ADDRESS, is_muxed_account, split_muxed
from lumen_etl.chain.positions import format_id
from lumen_etl.store.locators import locator_index
from lumen_etl.store.read.selection import Condition, Selection, all_of, any_of
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.ddl import column_value
from lumen_etl.store.schema.kinds import ColumnKind, JsonForm
from lumen_etl.store.schema.tables import EVENTS, TableSpec, feed_name

_MAX_PARAM_ADDRESSES = 4


class Clause(NamedTuple):
    columns: frozenset[str]
    """Those that it looks at."""
    test: Callable[[Row], bool]
    condition: Condition | None
    """None if the selection's contracts or ledgers say the same, or if SQL cannot help."""
    terms: Sequence[locator_index.Term] = ()


def _field(spec: TableSpec, column: str) -> str:
    """A column's name in the rows that are tested. An append table's are tested only by the feed."""
    return column if spec.latest_of else feed_name(spec, column)


def equal(search: Selection, column: Column, values: Sequence[Any]) -> Clause:
    spec, name, field = search.spec, column.name, _field(search.spec, column.name)
    condition, term = search.equality(name, values)
    form = column.traits.json_form
    shown = [str(v) if form is JsonForm.DECIMAL else v.hex() if form is JsonForm.HEX else v for v in values]
    if column.kind == ColumnKind.BYTES_LIST:
        condition = any_of(Condition(f'"{name}" = %s::bytea[]', [value]) for value in values)
    elif column.kind == ColumnKind.AMOUNT or column.kind == ColumnKind.INTEGER:
        if len(values) > 1:  # psycopg would send the list as the type that its first numbers fit in.
            condition = Condition(f'"{name}" = any(%s::{column.traits.sql_type}[])', [list(map(str, values))], name)
    elif any(lookup.name == name for lookup in spec.lookups):
        condition = Condition(f"{column_value(spec, name).as_string()} = any(%s)", [list(values)])
    elif column.kind == ColumnKind.HASH and not spec.needs_state and not spec.latest_of:
        term = list(map(locator_index.transaction_key, values))  # Each of its rows is from an event.
    elif (spec.name, name) == (EVENTS.name, "event_name"):
        term = _topic_keys(search, 0, list(map(json_values.as_text, values)))
    wanted = shown if column.kind == ColumnKind.BYTES_LIST else set(shown)
    return Clause(frozenset([name]), lambda row: row[field] in wanted, condition, [term] if term else [])


def either(clauses: Sequence[Clause]) -> Clause:
    if len(clauses) == 1:
        return clauses[0]
    conditions = [clause.condition for clause in clauses if clause.condition]
    is_located = all(clause.terms for clause in clauses)
    return Clause(
        frozenset().union(*(clause.columns for clause in clauses)),
        lambda row: any(clause.test(row) for clause in clauses),
        any_of(conditions) if len(conditions) == len(clauses) else None,
        [list(dict.fromkeys(key for clause in clauses for key in clause.terms[0]))] if is_located else [],
    )


def address(search: Selection, column: Column, addresses: Sequence[str]) -> Clause:
    """An `M…` address is its account in this column and its id in another, where the table has one."""
    choices = [equal(search, column, addresses)]
    if id_column := muxed_id_column(search.spec, column.name):
        for account, muxed_id in map(split_muxed, filter(is_muxed_account, addresses)):
            parts = equal(search, column, [account]), equal(search, Column(id_column, ColumnKind.TEXT), [str(muxed_id)])
            choices.append(_both(*parts))
    return either(choices)


def _both(one: Clause, other: Clause) -> Clause:
    condition = all_of(clause.condition for clause in (one, other) if clause.condition)
    terms = [*one.terms, *other.terms]
    return Clause(one.columns | other.columns, lambda row: one.test(row) and other.test(row), condition, terms)


def with_id(spec: TableSpec, places: Sequence[tuple[int, int]]) -> Clause:
    ids = {format_id(*place) for place in places}
    condition = any_of(Condition("ledger = %s and position = %s", place) for place in places)
    return Clause(frozenset([spec.id_column]), lambda row: row[spec.id_column] in ids, condition)


def bounded(spec: TableSpec, column: Column, bound: Any, *, is_least: bool) -> Clause:
    field, compare = _field(spec, column.name), operator.ge if is_least else operator.le
    number = int if column.traits.json_form is JsonForm.DECIMAL else lambda value: value
    text = f'"{column.name}" {">=" if is_least else "<="} %s'
    if column.kind == ColumnKind.FLOAT:  # PostgreSQL sorts NaN above every number.
        text += f""" and "{column.name}" <> 'NaN'"""

    def test(row: Row) -> bool:
        return row[field] is not None and bool(compare(number(row[field]), bound))

    return Clause(frozenset([column.name]), test, Condition(text, [bound], bounded_column=column.name))


def equal_json(spec: TableSpec, column: Column, meanings: list[Any]) -> Clause:
    field, texts = _field(spec, column.name), list(map(json_values.as_text, meanings))

    def test(row: Row) -> bool:
        found = json_values.decoded(row[field])
        return any(json_values.is_same(found, meaning) for meaning in meanings)

    # The API shows a missing value and a Void alike, as null.
    condition = Condition(f"""coalesce("{column.name}"::jsonb, 'null') = any(%s::jsonb[])""", [texts])
    return Clause(frozenset([column.name]), test, condition)


def topic(search: Selection, index: int, meanings: list[Any]) -> Clause:
    def test(row: Row) -> bool:
        found = json_values.decoded(row["decoded_topics"])[index : index + 1]
        return any(json_values.is_same(one, meaning) for one in found for meaning in meanings)

    same, columns = f"decoded_topics::jsonb -> {index} = any(%s::jsonb[])", frozenset(["decoded_topics"])
    if (spellings := json_values.only_spellings(meanings)) is None:
        return Clause(columns, test, Condition(same, [list(map(json_values.as_text, meanings))]))
    # Looking for the text first spares most rows a parse.
    found = " or ".join(["strpos(decoded_topics, %s) > 0"] * len(spellings))
    condition = Condition(f"case when {found} then {same} end", [*spellings, spellings])
    return Clause(columns, test, condition, [keys] if (keys := _topic_keys(search, index, spellings)) else [])


def _topic_keys(search: Selection, place: int, spellings: Sequence[str]) -> list[locator_index.LocatorKey]:
    return [locator_index.topic_key(contract, place, text) for contract in search.contracts for text in spellings]


def param(search: Selection, wanted: dict[str, Any]) -> Clause:
    """Only the test decides, since `enriched` is not stored. SQL finds the events that have the right addresses."""

    def test(row: Row) -> bool:
        if (enriched := json_values.decoded(row["enriched"])) is None:
            return False
        values = {name: own["value"] for name, own in enriched["params"].items()}
        return json_values.contains(values, wanted) or json_values.contains(enriched, wanted)

    addresses, places = addresses_in(list(wanted.values())), range(locator_index.OTHER_ADDRESSES + 1)
    conditions = [Condition("strpos(decoded_topics || decoded_value, %s) > 0", [one]) for one in addresses]
    terms = [[key for place in places for key in _topic_keys(search, place, [one])] for one in addresses]
    return Clause(frozenset(["enriched"]), test, all_of(conditions) if conditions else None, list(filter(None, terms)))


def addresses_in(value: Any) -> list[str]:
    """The first few, each with its quotes."""
    return list(dict.fromkeys(re.findall(f'"{ANY_ADDRESS}"', json.dumps(value))))[:_MAX_PARAM_ADDRESSES]
