"""Builds the clauses of a filter. Each states one condition twice: in SQL, and as a test of a row in memory.

A *locator* is an index from a transaction, topic or address to the ledgers that have it. A *term* is a list of locator
keys, of which a ledger must have at least one. `search` is the selection so far, which gives the table and contracts.
"""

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
from lumen_etl.store.schema.tables import CALLS, EVENTS, TRANSACTIONS, TableSpec, feed_name

_MAX_PARAM_ADDRESSES = 4
_LISTS_OF_TEXT = {(TRANSACTIONS.name, "operation_types"), (CALLS.name, "signers")}


class Clause(NamedTuple):
    """One condition on a row."""

    columns: frozenset[str]
    """The columns that the condition looks at."""
    test: Callable[[Row], bool]
    condition: Condition | None
    """The SQL, or None if the selection's contracts or ledgers already imply it, or if SQL cannot express it."""
    terms: Sequence[locator_index.Term] = ()
    """Locator terms that narrow down the ledgers to scan."""


def _field_name(spec: TableSpec, column: str) -> str:
    """Returns a column's name in the rows that are tested.

    Only the feed tests an append table's, and it renames some.
    """
    return column if spec.latest_of else feed_name(spec, column)


def equal(search: Selection, column: Column, values: Sequence[Any]) -> Clause:
    """Returns the clause that the column equals one of `values`."""
    spec, name, field = search.spec, column.name, _field_name(search.spec, column.name)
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
        term = list(map(locator_index.transaction_key, values))  # Its rows all come from events, so locators know them.
    elif (spec.name, name) == (EVENTS.name, "event_name"):
        term = _topic_keys(search, 0, list(map(json_values.as_text, values)))
    wanted = shown if column.kind == ColumnKind.BYTES_LIST else set(shown)
    return Clause(frozenset([name]), lambda row: row[field] in wanted, condition, [term] if term else [])


def either(clauses: Sequence[Clause]) -> Clause:
    """Returns the clause that at least one of `clauses` holds."""
    if len(clauses) == 1:
        return clauses[0]
    conditions = [clause.condition for clause in clauses if clause.condition]
    all_have_terms = all(clause.terms for clause in clauses)
    return Clause(
        frozenset().union(*(clause.columns for clause in clauses)),
        lambda row: any(clause.test(row) for clause in clauses),
        any_of(conditions) if len(conditions) == len(clauses) else None,
        [list(dict.fromkeys(key for clause in clauses for key in clause.terms[0]))] if all_have_terms else [],
    )


def address(search: Selection, column: Column, addresses: Sequence[str]) -> Clause:
    """Returns the clause that the column holds one of `addresses`.

    A muxed `M…` address also matches its account in this column with its id in another, where the table has one.
    """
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
    """Returns the clause that a row's event or storage change is at one of these (ledger, position) pairs."""
    ids = {format_id(*place) for place in places}
    condition = any_of(Condition("ledger = %s and position = %s", place) for place in places)
    return Clause(frozenset([spec.id_column]), lambda row: row[spec.id_column] in ids, condition)


def bounded(spec: TableSpec, column: Column, bound: Any, *, is_least: bool) -> Clause:
    """Returns the clause that the column is at least `bound` if `is_least`, or otherwise at most `bound`."""
    field, compare = _field_name(spec, column.name), operator.ge if is_least else operator.le
    number = int if column.traits.json_form is JsonForm.DECIMAL else lambda value: value
    text = f'"{column.name}" {">=" if is_least else "<="} %s'
    if column.kind == ColumnKind.FLOAT:  # PostgreSQL sorts NaN above every number.
        text += f""" and "{column.name}" <> 'NaN'"""

    def test(row: Row) -> bool:
        return row[field] is not None and bool(compare(number(row[field]), bound))

    return Clause(frozenset([column.name]), test, Condition(text, [bound], bounded_column=column.name))


def equal_json(spec: TableSpec, column: Column, interpretations: list[Any]) -> Clause:
    """Returns the clause that a JSON column equals one of the values.

    A column that is always a list of text, such as a call's `signers`, also matches if one of its items does.
    """
    field, texts = _field_name(spec, column.name), list(map(json_values.as_text, interpretations))
    is_list = (spec.name, column.name) in _LISTS_OF_TEXT and spec.name in spec.details
    items = [value for value in interpretations if is_list and isinstance(value, str)]

    def test(row: Row) -> bool:
        found = json_values.decoded(row[field])
        has_item = any(item in (found or ()) for item in items)
        return has_item or any(json_values.is_same(found, value) for value in interpretations)

    # The API shows a missing value and a Void alike, as null.
    condition = Condition(f"""coalesce("{column.name}"::jsonb, 'null') = any(%s::jsonb[])""", [texts])
    if items:
        condition = any_of([condition, Condition(f'"{column.name}"::jsonb ?| %s::text[]', [items])])
    return Clause(frozenset([column.name]), test, condition)


def topic(search: Selection, index: int, interpretations: list[Any]) -> Clause:
    """Returns the clause that an event's decoded topic at `index` equals one of the values."""

    def test(row: Row) -> bool:
        found = json_values.decoded(row["decoded_topics"])[index : index + 1]
        return any(json_values.is_same(one, value) for one in found for value in interpretations)

    same, columns = f"decoded_topics::jsonb -> {index} = any(%s::jsonb[])", frozenset(["decoded_topics"])
    if (texts := json_values.exact_texts(interpretations)) is None:
        return Clause(columns, test, Condition(same, [list(map(json_values.as_text, interpretations))]))
    # Searching for the text first saves parsing the JSON of most rows.
    found = " or ".join(["strpos(decoded_topics, %s) > 0"] * len(texts))
    condition = Condition(f"case when {found} then {same} end", [*texts, texts])
    return Clause(columns, test, condition, [keys] if (keys := _topic_keys(search, index, texts)) else [])


def _topic_keys(search: Selection, place: int, texts: Sequence[str]) -> list[locator_index.LocatorKey]:
    """Returns the locator keys for these JSON texts as the topic at `place`.

    There are none unless contracts are named.
    """
    return [locator_index.topic_key(contract, place, text) for contract in search.contracts for text in texts]


def param(search: Selection, wanted: dict[str, Any]) -> Clause:
    """Returns the clause that an event's parameters, or its whole `enriched` field, contain `wanted`.

    Only the test can decide that, because `enriched` is not stored. The SQL narrows the search to events that mention
    the addresses in `wanted`.
    """

    def test(row: Row) -> bool:
        if (enriched := json_values.decoded(row["enriched"])) is None:
            return False
        values = {name: parameter["value"] for name, parameter in enriched["params"].items()}
        return json_values.contains(values, wanted) or json_values.contains(enriched, wanted)

    # Locators record an address under the index of each of the first topics, or under OTHER_ADDRESSES for elsewhere.
    addresses, places = addresses_in(list(wanted.values())), range(locator_index.OTHER_ADDRESSES + 1)
    conditions = [Condition("strpos(decoded_topics || decoded_value, %s) > 0", [one]) for one in addresses]
    terms = [[key for place in places for key in _topic_keys(search, place, [one])] for one in addresses]
    return Clause(frozenset(["enriched"]), test, all_of(conditions) if conditions else None, list(filter(None, terms)))


def addresses_in(value: Any) -> list[str]:
    """Returns the first few addresses that occur in a JSON value, each with its double quotes."""
    return list(dict.fromkeys(re.findall(f'"{ANY_ADDRESS}"', json.dumps(value))))[:_MAX_PARAM_ADDRESSES]
