"""Puts two tokens in a fixed order, which is that of their addresses' bytes. Contracts compare addresses that way.

It differs from the order of their text, because a strkey's digits stand for larger numbers than its letters.
"""

import polars as pl

_DIGITS, _AFTER_LETTERS = "234567", "abcdef"


def comes_before(one: pl.Expr, other: pl.Expr) -> pl.Expr:
    """Returns whether the contract address `one` comes before `other`."""
    keys = [address.str.replace_many(list(_DIGITS), list(_AFTER_LETTERS)) for address in (one, other)]
    return keys[0] < keys[1]


def in_order(one: str, other: str) -> tuple[str, str]:
    """Returns the two contract addresses, with the one that comes before the other first."""
    first, second = sorted((one, other), key=lambda address: address.translate(str.maketrans(_DIGITS, _AFTER_LETTERS)))
    return first, second
