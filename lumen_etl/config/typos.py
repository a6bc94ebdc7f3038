"""Finds the typos in `.env` and the environment that would otherwise leave a setting at its default, unnoticed.

Throughout, `settings` is the set of all the settings' names, in upper case. No message quotes a value or a line,
since either can be a secret.
"""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

from dotenv.parser import Binding, parse_stream

_log = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_FIRST_WORD = re.compile(r"\s*(?:export\s+|set\s+)?(\w*)", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{([^}:]*)(:-[^}]*)?\}")
_OUR_PREFIX = re.compile("^LUMEN(_ETL|QRAPH)?_")
_UNIT = re.compile("_(SECS|SECONDS|MS|DAYS|PER_MIN|PER_MINUTE|BYTES|MB|ENABLED|ADDR|ADDRESS|IDS)$")
# A difference is a letter that one name has and the other lacks. Replacing a letter, or swapping two, counts as two.
_MAX_DIFFERENCE = 2
_SHORT_NAME_CHARS = 9
_ACCESS_SETTING = re.compile("REQUIRE_API_KEY|RATE_LIMIT|ALLOWED_HOSTS|INTROSPECTION")


@cache
def intended_setting(name: str, settings: frozenset[str]) -> str | None:
    """Returns the setting that this name seems to misspell, or None if it is a setting or is unlike any."""
    if name.upper() in settings:
        return None
    name = re.sub("[.-]", "_", name.upper())
    if (unprefixed := _OUR_PREFIX.sub("", name)) in settings:
        return unprefixed
    # A name such as OLD_DATABASE_URL is different on purpose, so the setting within it is no candidate.
    candidates = (
        setting
        for setting in settings
        if setting not in name or not re.fullmatch(f"([A-Z]+_)*{setting}(_[A-Z]+)*", name)
    )
    difference, nearest = min((_difference(name, setting), setting) for setting in candidates)
    return nearest if difference <= _MAX_DIFFERENCE else None


def _difference(name: str, setting: str) -> int:
    """Returns the least difference between the names: as written, without units, or with their words sorted."""
    return min(map(_letters_apart, _spellings(name), _spellings(setting)))


@cache
def _spellings(name: str) -> tuple[str, ...]:
    """Returns the name without underscores: as written, without units, and with its words sorted."""
    return name.replace("_", ""), _UNIT.sub("", name).replace("_", ""), "".join(sorted(name.split("_")))


def _letters_apart(one: str, other: str) -> int:
    """Returns how many letters the two names do not share. Names that are plainly unlike get their total length."""
    total = len(one) + len(other)
    if abs(len(one) - len(other)) > _MAX_DIFFERENCE:
        return total
    # GRPC_URL is a name in its own right, so a short name must at least begin alike.
    if len(set(one) ^ set(other)) > _MAX_DIFFERENCE or (len(other) < _SHORT_NAME_CHARS and one[:1] != other[:1]):
        return total
    return total - 2 * sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks())


def typos_in_file(path: Path, settings: frozenset[str]) -> Iterator[str]:
    """Yields a message, with its line number, for each line of the file that is malformed or misspells a setting."""
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig") as file:
        bindings = [binding for binding in parse_stream(file) if binding.key or binding.error]
    referred_to = {match[1] for binding in bindings for match in _REFERENCE.finditer(binding.value or "")}
    earlier: dict[str, str] = {}
    for binding in bindings:
        text, name = binding.original.string, binding.key or ""
        if binding.value is None or not _NAME.fullmatch(name):
            problem: str | None = _why_unreadable(binding, settings)
        elif name not in referred_to and (intended := intended_setting(name, settings)):
            problem = f"{name} is not a setting; did you mean {intended}?"
        else:
            problem = _problem_in_value(name, binding.value, earlier, settings)
            earlier[name.upper()] = binding.value.strip()
        if problem:
            blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
            yield f"{path.name}, line {binding.original.line + blank_lines}: {problem}"


def _why_unreadable(binding: Binding, settings: frozenset[str]) -> str:
    """Returns advice for a line that does not parse as NAME=value."""
    text = binding.original.string
    word = match[1].upper() if (match := _FIRST_WORD.match(text)) else ""
    name = word if word in settings else intended_setting(word, settings)
    if re.search(r"=\s*[\"']", text):
        return f"a quote in the value{f' of {name}' if name else ''} is not closed, or has more text after it"
    if name:
        return f"write it as {name}=value"
    return "expected NAME=value, or a comment that starts with #. A list goes on one line, with commas"


def _problem_in_value(name: str, value: str, earlier: dict[str, str], settings: frozenset[str]) -> str | None:
    """Returns what is wrong with a line's value, or None. `earlier` holds the values of the lines above it."""
    if enclosed := settings.intersection(re.findall(r"\s(\w+)\s*=", value)):
        return f"{min(enclosed)} is inside the value of {name}; close any quote, and give each setting its own line"
    if (name := name.upper()) not in settings:
        return None
    if earlier.get(name) and earlier[name] != value.strip():
        return f"{name} has another value on an earlier line; keep one of them"
    for other, default in _REFERENCE.findall(value):
        if not default and other not in os.environ and other.upper() not in earlier:
            return f"{name} refers to a variable that is not set"
    return None


def typos_in_environment(settings: frozenset[str], overridden: Iterable[str]) -> Iterator[str]:
    """Yields a message for each variable that misspells a setting which restricts access to the API.

    Any other misspelling is only logged, because other programs share the environment and a name like CONTRACT_ID may
    be theirs. Nothing is said if the setting is also given correctly, as a variable or among those `overridden`.
    """
    given = {name.upper() for name in (*os.environ, *overridden)}
    for name in list(os.environ):
        if (intended := intended_setting(name, settings)) and intended not in given:
            problem = f"the environment variable {name} is not a setting; did you mean {intended}?"
            if _ACCESS_SETTING.search(intended):
                yield problem
            else:
                _warn_once(problem)


@cache
def _warn_once(problem: str) -> None:
    _log.warning("%s", problem[0].upper() + problem[1:])
