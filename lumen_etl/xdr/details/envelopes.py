"""Pairs each transaction's result with its envelope, by the hash that the result gives."""

from hashlib import sha256

import numpy as np

from lumen_etl.chain.networks import Network
from lumen_etl.errors import XdrError
from lumen_etl.native.jit import Ints, kernel
from lumen_etl.native.memory import get_i64
from lumen_etl.native.slices import address_of
from lumen_etl.xdr import marks as m
from lumen_etl.xdr.details.outline import END, FIRST_MARK, START, WANTED, WIDTH
from lumen_etl.xdr.details.rows import KEY_BYTES, is_equal
from lumen_etl.xdr.walker import MARK_BITS

NO_ENVELOPE, UNWANTED = -1, -2

_TRANSACTION, _FEE_BUMP = (2).to_bytes(4), (5).to_bytes(4)
_USUAL_CLASSIC_BYTES = 400


class EnvelopeMatcher:
    def __init__(self, network: Network) -> None:
        self._network = network
        # An old envelope is hashed as a new one, whose source account starts with a tag of zero.
        prefixes = {m.BODY: _TRANSACTION, m.BODY_V0: _TRANSACTION + bytes(4), m.FEE_BUMP: _FEE_BUMP}
        self._prefixes = {mark: network.id + prefix for mark, prefix in prefixes.items()}

    def match(self, data: memoryview, base: int, marks: Ints, envelopes: Ints, transactions: Ints) -> Ints:
        """Returns the row in `envelopes` of each transaction, or UNWANTED if neither it nor its envelope is wanted.

        The two tables are outlines of the XDR in `data`, whose address is `base`. Envelopes are hashed in groups, until
        the wanted transactions are found. A simulated ledger can leave envelopes out, which gives NO_ENVELOPE. But if
        there are envelopes that match no result, the data is wrong.
        """
        matches = np.where(transactions[:, WANTED], NO_ENVELOPE, UNWANTED)
        is_wanted = envelopes[:, WANTED] != 0
        # Contracts' transactions are the larger ones, and are more often the ones that are wanted.
        is_large = envelopes[:, END] - envelopes[:, START] > _USUAL_CLASSIC_BYTES
        for number, group in enumerate((is_wanted, is_large & ~is_wanted, ~(is_large | is_wanted))):
            rows = group.nonzero()[0]
            hashes = np.frombuffer(self._hashes(data, base, marks, envelopes[rows]), np.uint8)
            slots = np.zeros(2 << len(rows).bit_length(), np.int64)
            if not _pair(address_of(hashes), rows, number == 0, slots, transactions.reshape(-1), matches):
                return matches
        missing = (transactions[matches == NO_ENVELOPE, START] - base).tolist()
        if len(envelopes) + len(missing) > len(transactions):
            tx_hash = data[missing[0] : missing[0] + KEY_BYTES].hex()
            raise XdrError(f"transaction {tx_hash} has no envelope, so the data is damaged or not of {self._network}")
        return matches

    def _hashes(self, data: memoryview, base: int, marks: Ints, envelopes: Ints) -> bytes:
        """Returns the transaction hashes of these envelopes, one after another."""
        prefixes, kinds = self._prefixes, marks[envelopes[:, FIRST_MARK]] % (1 << MARK_BITS)
        places = zip(kinds.tolist(), (envelopes[:, START : END + 1] - base).tolist(), strict=True)
        return b"".join([sha256(prefixes[kind] + data[start:end]).digest() for kind, (start, end) in places])


@kernel
def _pair(hashes: int, rows: Ints, are_wanted: bool, slots: Ints, transactions: Ints, matches: Ints) -> int:
    """Fills `matches` for the transactions whose hash is one of those at `hashes`, which belong to the envelope `rows`.

    An UNWANTED transaction is matched only if these envelopes `are_wanted`. `slots` is an empty hash table. Returns the
    number of wanted transactions that still have NO_ENVELOPE.
    """
    mask, missing = len(slots) - 1, 0
    for index in range(len(rows)):
        slot = get_i64(hashes + index * KEY_BYTES) & mask
        while slots[slot]:
            slot = slot + 1 & mask
        slots[slot] = index + 1
    for number in range(len(matches)):
        if matches[number] == NO_ENVELOPE or (matches[number] == UNWANTED and are_wanted):
            tx_hash = transactions[number * WIDTH + START]
            slot = get_i64(tx_hash) & mask
            while slots[slot] and not is_equal(tx_hash, hashes + (slots[slot] - 1) * KEY_BYTES, KEY_BYTES):
                slot = slot + 1 & mask
            if slots[slot]:
                matches[number] = rows[slots[slot] - 1]
            missing += matches[number] == NO_ENVELOPE
    return missing
