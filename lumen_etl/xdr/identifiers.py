"""Formats whole columns of contract addresses and row ids as text."""

import polars as pl

from lumen_etl.chain.positions import INDEX_BITS, LAST_INDEX
from lumen_etl.native.jit import Ints, kernel
from lumen_etl.native.memory import put8
from lumen_etl.native.slices import Slices, integers
from lumen_etl.xdr.text import CONTRACT_VERSION, MINUS, put_digits, put_strkey


def contract_addresses(hashes: Slices) -> pl.Series:
    """Returns the `C…` address of each contract hash.

    A null hash gives the empty string, as Stellar RPC does for an event without a contract.
    """
    return hashes.mapped(_strkeys).text()


def _strkeys(hashes: Slices) -> Slices:
    out, target = Slices.allocate(len(hashes), 56 * len(hashes) + 256)
    _put_contracts(hashes.addresses, hashes.sizes, target, out.addresses, out.sizes)
    return out


def row_ids(ledgers: pl.Series, positions: pl.Series) -> pl.Series:
    """Returns the id of each row in Stellar RPC's format, as `positions.format_id` does for one row."""
    out, target = Slices.allocate(len(ledgers), 30 * len(ledgers))
    _put_ids(integers(ledgers), integers(positions), target, out.addresses, out.sizes)
    return out.text()


@kernel
def _put_contracts(hashes: Ints, hash_sizes: Ints, out: int, addresses: Ints, sizes: Ints) -> None:
    """Writes each hash's `C…` address from `out` on, and fills `addresses` and `sizes` with the results."""
    for row in range(len(sizes)):
        end = put_strkey(out, CONTRACT_VERSION, hashes[row], 32) if hash_sizes[row] > 0 else out
        addresses[row], sizes[row], out = out, end - out, end


@kernel
def _put_ids(ledgers: Ints, positions: Ints, out: int, addresses: Ints, sizes: Ints) -> None:
    """Writes each row's id from `out` on, and fills `addresses` and `sizes` with the results."""
    for row in range(len(sizes)):
        end = put8(put_digits(out, ledgers[row] << 32 | positions[row] >> INDEX_BITS, 19), MINUS)
        end = put_digits(end, positions[row] & LAST_INDEX, 10)
        addresses[row], sizes[row], out = out, end - out, end
