"""Polars expressions over contract values. Each accessor gives null for a value of any other type."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from lumen_etl.native.slices import Slices
from lumen_etl.xdr import navigate, render, tags


def topic(index: int) -> "Value":
    """An event's topic, from 0. Negative indexes count from the end."""
    return Value(pl.col("topics").list.get(index, null_on_oob=True))


def topic_count() -> pl.Expr:
    return pl.col("topics").list.len()


def value() -> "Value":
    """An event's data, or a storage entry's new value."""
    return Value(pl.col("value"))


def key() -> "Value":
    """A storage entry's key."""
    return Value(pl.col("key"))


@dataclass(frozen=True, eq=False)
class Value:
    raw: pl.Expr

    def item(self, index: int) -> "Value":
        """An item of a Vec. Negative indexes count from the end."""
        return Value(self._map(lambda values: navigate.vec_item(values, index), pl.Binary()))

    def field(self, name: str) -> "Value":
        """The value under a Symbol key of a Map."""
        text = name.encode()
        symbol = tags.SYMBOL.to_bytes(4) + len(text).to_bytes(4) + text + bytes(-len(text) % 4)
        return Value(self._map(lambda values: navigate.map_value(values, symbol), pl.Binary()))

    def exists(self) -> pl.Expr:
        """Whether there is such a topic, item or field at all."""
        return self.raw.is_not_null()

    def is_string(self) -> pl.Expr:
        return self._is(tags.STRING).fill_null(False)

    def address(self) -> pl.Expr:
        return self._text(tags.ADDRESS)

    def symbol(self) -> pl.Expr:
        return self._text(tags.SYMBOL)

    def string(self) -> pl.Expr:
        """`0x` and hex if it is not UTF-8 or holds a NUL, as in decoded JSON."""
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

    def i128(self) -> pl.Expr:
        return self._number(tags.I128, pl.Int128(), 16)

    def u128(self) -> pl.Expr:
        """Decimal text, which an `Amount` column takes; so are `u256` and `i256`."""
        return self._text(tags.U128)

    def u256(self) -> pl.Expr:
        return self._text(tags.U256)

    def i256(self) -> pl.Expr:
        return self._text(tags.I256)

    def text(self) -> pl.Expr:
        """Any number, bytes, String, Symbol or address, spelled as in decoded JSON."""
        return self._text(*range(tags.U32, tags.SYMBOL + 1), tags.ADDRESS)

    def json(self) -> pl.Expr:
        """Any value, as JSON text for a `Json` column."""
        return self._map(lambda values: render.to_json(Slices.of(values)), pl.String())

    def _is(self, tag: int) -> pl.Expr:
        return self.raw.bin.starts_with(tag.to_bytes(4))

    def _number(self, tag: int, dtype: pl.DataType, size: int) -> pl.Expr:
        return pl.when(self._is(tag)).then(self.raw.bin.slice(4, size).bin.reinterpret(dtype=dtype, endianness="big"))

    def _text(self, *accepted: int) -> pl.Expr:
        return self._map(lambda values: render.to_text(Slices.of(values), *accepted), pl.String())

    def _map(self, function: Callable[[pl.Series], pl.Series], dtype: pl.DataType) -> pl.Expr:
        return self.raw.map_batches(function, dtype, is_elementwise=True)
