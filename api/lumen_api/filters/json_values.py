"""Compares JSON values as PostgreSQL does."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from lumen_etl.store.read.paging import is_storable


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def decoded(value: Any) -> Any:
    """Rows hold JSON that is not parsed yet."""
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def meanings_of(given: Any) -> list[Any]:
    """A filter matches its text, and what that text means as JSON. So `5` finds both `5` and `"5"`."""
    meanings: list[Any] = [text := given if isinstance(given, str) else as_text(given)]
    if not is_storable(text):
        raise ValueError("is not valid text")
    with suppress(msgspec.MsgspecError, RecursionError, ValueError):
        meaning = msgspec.json.decode(text)
        if "\\u0000" not in as_text(meaning).replace("\\\\", ""):
            meanings.append(meaning)
    return meanings


def only_spellings(meanings: list[Any]) -> list[str] | None:
    """How stored JSON spells them, unless one has many spellings."""
    has_many = any(isinstance(meaning, list | dict | float) for meaning in meanings)
    return None if has_many else list(map(as_text, meanings))


def contains(whole: Any, part: Any) -> bool:
    """As `@>`."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and contains(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return isinstance(whole, list) and all(any(contains(item, wanted) for item in whole) for wanted in part)
    return is_same(whole, part)


def is_same(one: Any, other: Any) -> bool:
    """As `=`, where true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
