"""Builds Polars expressions that read contract values, which are stored as the XDR of an ScVal.

Each accessor gives null for a value of any other type. The XDR starts with a 4-byte *tag* that gives the value's type.

A call from Polars into Python costs more than reading a ledger's values does. So a `Value` only notes each *step* into
a Vec or Map, and the accessor at the end of the chain takes all the steps in one call.
"""

import builtins
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

import polars as pl

from lumen_etl.contracts.timeline import executable_of, is_wasm
from lumen_etl.runtime.lazy import lazy_module
from lumen_etl.xdr import tags

if TYPE_CHECKING:
    from lumen_etl.native import slices
    from lumen_etl.xdr import navigate, render
else:
    # These modules import Numba. The API loads plugins for their routes, and should not have to load Numba too.
    navigate, render = lazy_module("lumen_etl.xdr.navigate"), lazy_module("lumen_etl.xdr.render")
    slices = lazy_module("lumen_etl.native.slices")

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Step = Callable[["slices.Slices"], "slices.Slices"]


def _reused(function: _Function) -> _Function:
    """Keeps a function's recent results. Plugins build the same expressions for every batch, and none can change."""
    return cast(_Function, lru_cache(maxsize=1024)(function))


@_reused
def topic(index: int) -> "Value":
    """Returns an event's topic, counting from 0. Negative indexes count from the end."""
    return Value(pl.col("topics").list.get(index, null_on_oob=True))


def topics(read: "Callable[[Value], pl.Expr]") -> pl.Expr:
    """Returns a list of what `read` makes of each topic: `topics(Value.address)`."""
    return pl.col("topics").list.eval(read(_ELEMENT))


def topic_count() -> pl.Expr:
    return pl.col("topics").list.len()


@_reused
def value() -> "Value":
    """Returns an event's data, or a storage entry's new value."""
    return Value(pl.col("value"))


@_reused
def key() -> "Value":
    """Returns a storage entry's key."""
    return Value(pl.col("key"))


class Value:
    """A column of contract values, whose methods select a part of each value or convert it to a Polars type.

    A method gives null where the value is not of the type that it reads.
    """

    def __init__(self, raw: pl.Expr) -> None:
        """`raw` is the expression for the values' XDR."""
        self._start = raw
        self._steps: tuple[_Step, ...] = ()

    @cached_property
    def raw(self) -> pl.Expr:
        """The expression for the values' XDR."""
        return self._apply(lambda values: values.binary(), pl.Binary()) if self._steps else self._start

    @_reused
    def item(self, index: int) -> "Value":
        """Returns an item of a Vec. Negative indexes count from the end."""
        return self._then(lambda values: navigate.vec_item(values, index))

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
        return self._each(self._items(tags.VEC), tags.VEC, read)

    def each_key(self, read: "Callable[[Value], pl.Expr]") -> pl.Expr:
        """Returns a list of what `read` makes of each key of a Map."""
        return self._each(self._items(tags.MAP).list.gather_every(2), tags.MAP, read)

    def each_value(self, read: "Callable[[Value], pl.Expr]") -> pl.Expr:
        """Returns a list of what `read` makes of each value of a Map, whatever its keys are."""
        return self._each(self._items(tags.MAP).list.gather_every(2, offset=1), tags.MAP, read)

    @_reused
    def storage(self) -> "Value":
        """Returns the storage of a contract instance, which is a Map."""
        return self._then(lambda values: navigate.instance_storage(values))

    def wasm_hash(self) -> pl.Expr:
        """Returns the hash of a contract instance's WASM, in hex. It is null for any other kind of executable."""

        def hashes(values: "slices.Slices") -> pl.Series:
            names = (executable_of(xdr) if xdr else "" for xdr in navigate.instance_executable(values.binary()))
            return pl.Series([name if is_wasm(name) else None for name in names], dtype=pl.String)

        return self._apply(hashes, pl.String())

    @_reused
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

    @_reused
    def json(self) -> pl.Expr:
        """Returns any value as JSON text, for a `Json` column."""
        return self._apply(lambda values: render.to_json(values), pl.String())

    def _then(self, step: _Step) -> "Value":
        """Returns the parts of these values that one more step leads to."""
        part = Value(self._start)
        part._steps = (*self._steps, step)
        return part

    def _items(self, tag: int) -> pl.Expr:
        """Returns the XDR of each item of a Vec, or of each key and value of a Map in turn."""
        return self._apply(lambda values: navigate.items(values, tag), pl.List(pl.Binary))

    def _each(self, items: pl.Expr, tag: int, read: "Callable[[Value], pl.Expr]") -> pl.Expr:
        """Returns a list of what `read` makes of the items, for the values that have this tag."""
        return pl.when(self._has_tag(tag)).then(items.list.eval(read(_ELEMENT)))

    @_reused
    def _map_value(self, key_xdr: builtins.bytes) -> "Value":
        """Returns the value under the key of a Map that has this XDR."""
        return self._then(lambda values: navigate.map_value(values, key_xdr))

    @_reused
    def _has_tag(self, tag: int) -> pl.Expr:
        return self.raw.bin.starts_with(tag.to_bytes(4))

    @_reused
    def _number(self, tag: int, dtype: pl.DataType, size: int) -> pl.Expr:
        """Returns the `size` bytes after the tag as a big-endian number, for the values that have this tag."""
        if self._steps:
            body = self._then(lambda values: navigate.body(values, tag, size)).raw
        else:  # Polars can do this alone, with no call into Python.
            body = pl.when(self._has_tag(tag)).then(self.raw.bin.slice(4, size))
        return body.bin.reinterpret(dtype=dtype, endianness="big")

    @_reused
    def _text(self, *accepted: int) -> pl.Expr:
        """Returns the text of the values that have one of the `accepted` tags."""
        return self._apply(lambda values: render.to_text(values, *accepted), pl.String())

    def _apply(self, function: Callable[["slices.Slices"], pl.Series], dtype: pl.DataType) -> pl.Expr:
        """Returns an expression that takes the steps on each batch of XDR and calls `function`, which gives `dtype`."""
        steps = self._steps

        def read(series: pl.Series) -> pl.Series:
            values = slices.Slices.of(series)
            for step in steps:
                values = step(values)
            return function(values)

        return self._start.map_batches(read, dtype, is_elementwise=True)


_ELEMENT = Value(pl.element())


def _u32s_xdr(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(4) for number in numbers)


def _symbol_xdr(name: str) -> bytes:
    text = name.encode()
    return _u32s_xdr(tags.SYMBOL, len(text)) + text + bytes(-len(text) % 4)
