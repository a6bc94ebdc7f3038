"""Compares JSON values as PostgreSQL does, so that a filter gives the same rows in Python as in SQL."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from lumen_etl.store.read.paging import is_storable


def as_text(value: Any) -> str:
    """Returns the value as JSON, with non-ASCII characters left as they are."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def decoded(value: Any) -> Any:
    """Returns a row's value, parsing it if it is still raw JSON."""
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def interpretations_of(given: Any) -> list[Any]:
    """Returns the JSON values that a filter's value matches: its text as a string, and that text parsed as JSON.

    So `5` finds both `5` and `"5"`. A parsed value with a NUL is left out, because PostgreSQL cannot take it.
    """
    interpretations: list[Any] = [text := given if isinstance(given, str) else as_text(given)]
    if not is_storable(text):
        raise ValueError("is not valid text")
    with suppress(msgspec.MsgspecError, RecursionError, ValueError):
        value = msgspec.json.decode(text)
        if "\\u0000" not in as_text(value).replace("\\\\", ""):
            interpretations.append(value)
    return interpretations


def exact_texts(interpretations: list[Any]) -> list[str] | None:
    """Returns the text that stored JSON has for each value, or None if one can be written in several ways."""
    has_many = any(isinstance(value, list | dict | float) for value in interpretations)
    return None if has_many else list(map(as_text, interpretations))


def contains(whole: Any, part: Any) -> bool:
    """Returns whether `whole` contains `part`, as PostgreSQL's `@>` does."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and contains(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return isinstance(whole, list) and all(any(contains(item, wanted) for item in whole) for wanted in part)
    return is_same(whole, part)


def is_same(one: Any, other: Any) -> bool:
    """Returns whether two values are equal as jsonb. Unlike in Python, true does not equal 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
