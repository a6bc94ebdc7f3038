"""Parses the XDR type definitions that stellar-sdk ships in its docstrings.

The scanner takes every offset from these definitions, so a new protocol usually needs only a newer stellar-sdk.
"""

import re
from collections import deque
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

UNBOUNDED = 2**32 - 1
_PRIMITIVE_SIZES = {"int": 4, "bool": 4, "float": 4, "hyper": 8, "double": 8}
_SOURCE = re.compile(r'XDR Source Code::\s*((?:typedef|(?:enum|struct|union) (?!switch)\w).*?)"""', re.DOTALL)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_MEMBER = re.compile(r"(\w+)\s*=\s*(-?\w+)")
_TOKEN = re.compile(r"-?\w+|\S")


@dataclass(frozen=True)
class Fixed:
    """A value of a fixed size in bytes, such as an integer, an enum or a hash."""

    size: int


@dataclass(frozen=True)
class Opaque:
    """A string or byte array of up to `limit` bytes, after its length."""

    limit: int


@dataclass(frozen=True)
class Named:
    """A reference to another type by its name."""

    name: str


@dataclass(frozen=True)
class Array:
    """Up to `limit` items, after their count."""

    item: "Type"
    limit: int


@dataclass(frozen=True)
class Field:
    name: str
    type: "Type"


@dataclass(frozen=True)
class Struct:
    fields: tuple[Field, ...]


@dataclass(frozen=True)
class Union:
    """A tag, then the field that `arms` gives for that tag. An optional value is a union with tags 0 and 1."""

    arms: tuple[tuple[int, Field], ...]


Type = Fixed | Opaque | Named | Array | Struct | Union
_VOID = Field("", Fixed(0))


@cache
def _sdk_files() -> list[str]:
    """Returns the text of stellar-sdk's XDR modules. Reading them is ten times quicker than importing them."""
    spec = find_spec("stellar_sdk")
    assert spec
    assert spec.origin
    return [path.read_text(encoding="utf-8") for path in (Path(spec.origin).parent / "xdr").glob("*.py")]


@cache
def _sources() -> list[str]:
    """Returns the XDR source of each definition, without comments."""
    return [_COMMENT.sub("", match[1]) for text in _sdk_files() if (match := _SOURCE.search(text))]


def enum_members(name: str) -> dict[int, str]:
    """Returns the name of each member of an XDR enum, by its value."""
    (source,) = (source for source in _sources() if source.split()[:2] == ["enum", name])
    return {int(value, 0): member for member, value in _MEMBER.findall(source)}


@cache
def definitions() -> dict[str, Type]:
    """Returns every XDR type by its name."""
    files, sources = _sdk_files(), _sources()
    constants = [match for text in files if "#: const" in text for match in re.findall(r"const (\w+) = (\w+);", text)]
    constants += _MEMBER.findall(" ".join(text for text in sources if text.startswith("enum")))
    values = {"FALSE": "0", "TRUE": "1", **dict(constants)}
    fields = (_Parser(source, values).definition() for source in sources)
    return {field.name: field.type for field in fields}


class _Parser:
    """Parses one definition in the XDR language of RFC 4506, section 6. `values` has the named constants."""

    def __init__(self, source: str, values: dict[str, str]) -> None:
        self._tokens = deque(_TOKEN.findall(source))
        self._values = values
        self._next = self._tokens.popleft

    def definition(self) -> Field:
        keyword = self._next()
        if keyword == "typedef":
            return self._declaration()
        return Field(self._next(), self._type(keyword))

    def _accept(self, token: str) -> bool:
        """Consumes the next token and returns True if it is this one."""
        return self._tokens[0] == token and bool(self._next())

    def _skip_past(self, token: str) -> None:
        while self._next() != token:
            pass

    def _number(self, closer: str) -> int:
        """Reads a number or a named constant up to `closer`. An absent number means that there is no limit."""
        token = self._next()
        if token == closer:
            return UNBOUNDED
        self._skip_past(closer)
        while token in self._values:
            token = self._values[token]
        return int(token, 0)

    def _declaration(self) -> Field:
        self._accept("unsigned")
        keyword = self._next()
        field = _VOID if keyword == "void" else self._declarator(keyword)
        self._skip_past(";")
        return field

    def _declarator(self, keyword: str) -> Field:
        """Reads the rest of a declaration whose type begins with `keyword`: its name, and any `*`, `[n]` or `<n>`."""
        base, is_bytes = self._type(keyword), keyword in ("opaque", "string")
        if self._accept("*"):
            return Field(self._next(), Union(((0, _VOID), (1, Field("", base)))))
        name = self._next()
        if self._accept("["):
            count = self._number("]")
            return Field(name, Fixed(count + -count % 4) if is_bytes else Struct((Field("", base),) * count))
        if self._accept("<"):
            limit = self._number(">")
            return Field(name, Opaque(limit) if is_bytes else Array(base, limit))
        return Field(name, base)

    def _type(self, keyword: str) -> Type:
        """Reads the type that begins with `keyword`, including the body of an enum, struct or union."""
        match keyword:
            case "enum":
                self._skip_past("}")
                return Fixed(4)
            case "struct":
                self._skip_past("{")
                fields = []
                while not self._accept("}"):
                    fields.append(self._declaration())
                return Struct(tuple(fields))
            case "union":
                self._skip_past("{")
                arms = []
                while not self._accept("}"):
                    tags = []
                    while self._accept("case"):
                        tags.append(self._number(":"))
                    arm = self._declaration()
                    arms += [(tag, arm) for tag in tags]
                return Union(tuple(arms))
        return Fixed(_PRIMITIVE_SIZES[keyword]) if keyword in _PRIMITIVE_SIZES else Named(keyword)
