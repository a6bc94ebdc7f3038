"""Builds Polars expressions that read contract values, which are stored as the XDR of an ScVal.

Each accessor gives null for a value of any other type. The XDR starts with a 4-byte *tag* that gives the value's type.
"""

import builtins
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

from lumen_etl.contracts.timeline import executable_of, is_wasm
from lumen_etl.runtime.lazy import lazy_module
from lumen_etl.xdr import tags

if TYPE_CHECKING:
    from lumen_etl.xdr import navigate, render
else:
    # These modules import Numba. The API loads plugins for their routes, and should not have to load Numba too.
    navigate, render = lazy_module("lumen_etl.xdr.navigate"), lazy_module("lumen_etl.xdr.render")


def topic(index: int) -> "Value":
    """Returns an event's topic, counting from 0. Negative indexes count from the end."""
    return Value(pl.col("topics").list.get(index, null_on_oob=True))


def topics(read: "Callable[[Value], pl.Expr]") -> pl.Expr:
    """Returns a list of what `read` makes of each topic: `topics(Value.address)`."""
    return pl.col("topics").list.eval(read(Value(pl.element())))


def topic_count() -> pl.Expr:
    return pl.col("topics").list.len()


def value() -> "Value":
    """Returns an event's data, or a storage entry's new value."""
    return Value(pl.col("value"))


def key() -> "Value":
    """Returns a storage entry's key."""
    return Value(pl.col("key"))


@dataclass(frozen=True, eq=False)
class Value:
    """A column of contract values, whose methods select a part of each value or convert it to a Polars type.

    `raw` is the expression for the values' XDR. A method gives null where the value is not of the type that it reads.
    """

    raw: pl.Expr

    def item(self, index: int) -> "Value":
        """Returns an item of a Vec. Negative indexes count from the end."""
        return Value(self._apply(lambda values: navigate.vec_item(values, index), pl.Binary()))

    def field(self, name: str) -> "Value":
        """Returns the value under a Symbol key of a Map."""
        return self._map_value(_symbol_xdr(name))

    def entry(self, key: int | list[str]) -> "Value":
        """Returns the value under a u32 key of a Map, or under a Vec of Symbols such as `["TokenA"]`."""
        if isinstance(key, int):
            return self._map_value(_u32s_xdr(tags.U32, key))
        return self._map_value(_u32s_xdr(tags.VEC, 1, len(key)) + b"".join(map(_symbol_xdr, key)))

    def each(self, read: "Callable[[Value], pl.Expr]") -> pl.Expr:
        """Returns a list of what `read` makes of each item of a Vec: `each(Value.i128)`."""
        items = self._apply(lambda values: navigate.vec_items(values), pl.List(pl.Binary))
        return pl.when(self._has_tag(tags.VEC)).then(items.list.eval(read(Value(pl.element()))))

    def each_key(self, read: "Callable[[Value], pl.Expr]") -> pl.Expr:
        """Returns a list of what `read` makes of each key of a Map."""
        return self._each_of_map(read, offset=0)

    def each_value(self, read: "Callable[[Value], pl.Expr]") -> pl.Expr:
        """Returns a list of what `read` makes of each value of a Map, whatever its keys are."""
        return self._each_of_map(read, offset=1)

    def storage(self) -> "Value":
        """Returns the storage of a contract instance, which is a Map."""
        return Value(self._apply(lambda values: navigate.instance_storage(values), pl.Binary()))

    def wasm_hash(self) -> pl.Expr:
        """Returns the hash of a contract instance's WASM, in hex. It is null for any other kind of executable."""

        def hashes(values: pl.Series) -> pl.Series:
            names = (executable_of(xdr) if xdr else "" for xdr in navigate.instance_executable(values))
            return pl.Series([name if is_wasm(name) else None for name in names], dtype=pl.String)

        return self._apply(hashes, pl.String())

    def is_instance_key(self) -> pl.Expr:
        """Returns whether this is the key of a contract's instance entry."""
        return self._has_tag(tags.LEDGER_KEY_CONTRACT_INSTANCE).fill_null(False)

    def exists(self) -> pl.Expr:
        """Returns whether there is such a topic, item or field at all."""
        return self.raw.is_not_null()

    def is_string(self) -> pl.Expr:
        return self._has_tag(tags.STRING).fill_null(False)

    def is_void(self) -> pl.Expr:
        return self._has_tag(tags.VOID).fill_null(False)

    def is_vec(self) -> pl.Expr:
        return self._has_tag(tags.VEC).fill_null(False)

    def is_map(self) -> pl.Expr:
        return self._has_tag(tags.MAP).fill_null(False)

    def length(self) -> pl.Expr:
        """Returns the number of items in a Vec, or of entries in a Map."""
        count = self.raw.bin.slice(8, 4).bin.reinterpret(dtype=pl.UInt32(), endianness="big")
        return pl.when(self.is_vec() | self.is_map()).then(count)

    def address(self) -> pl.Expr:
        return self._text(tags.ADDRESS)

    def symbol(self) -> pl.Expr:
        return self._text(tags.SYMBOL)

    def string(self) -> pl.Expr:
        """Returns a String's text. As in decoded JSON, it is `0x` and hex if it is not UTF-8 or holds a NUL."""
        return self._text(tags.STRING)

    def bytes(self) -> pl.Expr:
        return self._text(tags.BYTES).str.slice(2).str.decode("hex")

    def boolean(self) -> pl.Expr:
        return self._number(tags.BOOL, pl.UInt32(), 4) == 1

    def u32(self) -> pl.Expr:
        return self._number(tags.U32, pl.UInt32(), 4)

    def i32(self) -> pl.Expr:
        return self._number(tags.I32, pl.Int32(), 4)

    def u64(self) -> pl.Expr:
        return self._number(tags.U64, pl.UInt64(), 8)

    def i64(self) -> pl.Expr:
        return self._number(tags.I64, pl.Int64(), 8)

    def timepoint(self) -> pl.Expr:
        """Returns a Timepoint, in seconds."""
        return self._number(tags.TIMEPOINT, pl.UInt64(), 8)

    def duration(self) -> pl.Expr:
        """Returns a Duration, in seconds."""
        return self._number(tags.DURATION, pl.UInt64(), 8)

    def i128(self) -> pl.Expr:
        return self._number(tags.I128, pl.Int128(), 16)

    def u128(self) -> pl.Expr:
        """Returns a u128 as decimal text, which an `Amount` column takes."""
        return self._text(tags.U128)

    def u256(self) -> pl.Expr:
        """Returns a u256 as decimal text, which an `Amount` column takes."""
        return self._text(tags.U256)

    def i256(self) -> pl.Expr:
        """Returns an i256 as decimal text, which an `Amount` column takes."""
        return self._text(tags.I256)

    def text(self) -> pl.Expr:
        """Returns any number, bytes, String, Symbol or address as text, written as in decoded JSON."""
        return self._text(*range(tags.U32, tags.SYMBOL + 1), tags.ADDRESS)

    def json(self) -> pl.Expr:
        """Returns any value as JSON text, for a `Json` column."""
        return self._apply(lambda values: render.json_of(values), pl.String())

    def _each_of_map(self, read: "Callable[[Value], pl.Expr]", offset: int) -> pl.Expr:
        """Returns a list of what `read` makes of a Map's keys if `offset` is 0, or of its values if it is 1."""
        items = Value(pl.when(self.is_map()).then(self.raw))._apply(_map_items, pl.List(pl.Binary))
        chosen = items.list.gather_every(2, offset=offset)
        return pl.when(self.is_map()).then(chosen.list.eval(read(Value(pl.element()))))

    def _map_value(self, key_xdr: builtins.bytes) -> "Value":
        """Returns the value under the key of a Map that has this XDR."""
        return Value(self._apply(lambda values: navigate.map_value(values, key_xdr), pl.Binary()))

    def _has_tag(self, tag: int) -> pl.Expr:
        return self.raw.bin.starts_with(tag.to_bytes(4))

    def _number(self, tag: int, dtype: pl.DataType, size: int) -> pl.Expr:
        """Returns the `size` bytes after the tag as a big-endian number, for the values that have this tag."""
        return pl.when(self._has_tag(tag)).then(
            self.raw.bin.slice(4, size).bin.reinterpret(dtype=dtype, endianness="big")
        )

    def _text(self, *accepted: int) -> pl.Expr:
        """Returns the text of the values that have one of the `accepted` tags."""
        return self._apply(lambda values: render.text_of(values, *accepted), pl.String())

    def _apply(self, function: Callable[[pl.Series], pl.Series], dtype: pl.DataType) -> pl.Expr:
        """Returns an expression that calls `function` on each batch of XDR, and whose result has the type `dtype`."""
        return self.raw.map_batches(function, dtype, is_elementwise=True)


def _map_items(maps: pl.Series) -> pl.Series:
    """Returns the list of each Map's keys and values. A Map is laid out as a Vec in which they alternate."""
    vecs = [xdr and _u32s_xdr(tags.VEC, 1, 2 * int.from_bytes(xdr[8:12])) + xdr[12:] for xdr in maps]
    return navigate.vec_items(pl.Series(vecs, dtype=pl.Binary))


def _u32s_xdr(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(4) for number in numbers)


def _symbol_xdr(name: str) -> bytes:
    text = name.encode()
    return _u32s_xdr(tags.SYMBOL, len(text)) + text + bytes(-len(text) % 4)
