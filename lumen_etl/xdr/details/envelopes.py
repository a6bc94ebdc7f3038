"""Pairs each transaction's result with its envelope, by the hash that the result gives."""

from hashlib import sha256

import numpy as np

from lumen_etl.chain.networks import Network
from lumen_etl.errors import XdrError
from lumen_etl.native.jit import Buffer, Ints, helper, kernel
from lumen_etl.native.memory import get_i64, get_u32
from lumen_etl.native.slices import address_of, scratch
from lumen_etl.xdr import marks as m
from lumen_etl.xdr.details.outline import END, FIRST_MARK, START, WANTED, WIDTH
from lumen_etl.xdr.details.rows import KEY_BYTES, address_at, is_equal, kind_of

NO_ENVELOPE, UNWANTED = -1, -2

_TRANSACTION, _FEE_BUMP = (2).to_bytes(4), (5).to_bytes(4)
_PAYER_SLOTS = 1 << 13
_WANTED_ENVELOPES, _LIKELY_ENVELOPES, _OTHER_ENVELOPES = range(3)
_HASHED = -1  # This replaces an envelope's WANTED flag once it has been hashed.


class EnvelopeMatcher:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._payers: Buffer = np.empty(_PAYER_SLOTS, np.uint8)
        # An old envelope is hashed as a new one, whose source account starts with a tag of zero.
        prefixes = {m.BODY: _TRANSACTION, m.BODY_V0: _TRANSACTION + bytes(4), m.FEE_BUMP: _FEE_BUMP}
        self._prefixes = {mark: network.id + prefix for mark, prefix in prefixes.items()}

    def match(self, data: memoryview, base: int, marks: Ints, envelopes: Ints, transactions: Ints) -> Ints:
        """Returns the row in `envelopes` of each transaction, or UNWANTED if neither it nor its envelope is wanted.

        The two tables are outlines of the XDR in `data`, whose address is `base`. Envelopes are hashed in groups, until
        the wanted transactions are found. A simulated ledger can leave envelopes out, which gives NO_ENVELOPE. But if
        there are envelopes that match no result, the data is wrong.
        """
        prefixes, matches = self._prefixes, scratch(len(transactions) // WIDTH)
        rows, places = scratch(len(envelopes) // WIDTH), scratch(len(envelopes))
        for group in (_WANTED_ENVELOPES, _LIKELY_ENVELOPES, _OTHER_ENVELOPES):
            count = _choose(group, marks, base, (envelopes, transactions), matches, self._payers, rows, places)
            numbers = iter(places[: 3 * count].tolist())
            triples = zip(numbers, numbers, numbers, strict=True)
            digests = b"".join([sha256(prefixes[kind] + data[start:end]).digest() for kind, start, end in triples])
            hashes, slots = np.frombuffer(digests, np.uint8), np.zeros(2 << count.bit_length(), np.int64)
            paired, missing = _pair(address_of(hashes), rows[:count], group, slots, transactions, matches)
            if group == _WANTED_ENVELOPES and paired < count:
                raise self._mismatch()
            if not missing:
                return matches
        if len(rows) + missing > len(matches):
            raise self._mismatch()
        return matches

    def _mismatch(self) -> XdrError:
        return XdrError(f"a transaction's envelope matches no result, so the data is damaged or not of {self._network}")


@helper
def _payer_at(marks: Ints, number: int) -> int:
    """Returns a few bits of the key of the account that ends at a mark."""
    return get_u32(address_at(marks, number) - 4) % _PAYER_SLOTS


@kernel
def _choose(
    group: int,
    marks: Ints,
    base: int,
    outlines: tuple[Ints, Ints],
    matches: Ints,
    payers: Buffer,
    rows: Ints,
    places: Ints,
) -> int:
    """Lists the envelopes of a group that are not yet hashed in `rows`, and returns their count.

    `places` gets the kind of each one's first mark, and the offsets from `base` of the bytes to hash. The first group
    also sets `matches` up. An envelope is *likely* if its payer seems to be charged for a transaction that lacks its
    envelope. `payers` is scratch space for those accounts.
    """
    envelopes, transactions = outlines
    for slot in range(len(payers) if group == _LIKELY_ENVELOPES else 0):
        payers[slot] = 0
    for index in range(len(matches)):
        if group == _WANTED_ENVELOPES:
            matches[index] = NO_ENVELOPE if transactions[index * WIDTH + WANTED] else UNWANTED
        elif group == _LIKELY_ENVELOPES and matches[index] == NO_ENVELOPE:
            number = transactions[index * WIDTH + FIRST_MARK]
            while kind_of(marks, number) not in (m.OLD_ACCOUNT, m.APPLY_CHANGES):
                number += 1
            payers[_payer_at(marks, number)] = 1
    count = 0
    for row in range(0, len(envelopes), WIDTH):
        first, state = envelopes[row + FIRST_MARK], envelopes[row + WANTED]
        is_chosen = state != 0 or group == _OTHER_ENVELOPES
        if group == _LIKELY_ENVELOPES:
            is_chosen = payers[_payer_at(marks, first + 1)] != 0
        if is_chosen and state != _HASHED:
            rows[count], envelopes[row + WANTED] = row // WIDTH, _HASHED
            places[3 * count] = kind_of(marks, first)
            places[3 * count + 1], places[3 * count + 2] = envelopes[row + START] - base, envelopes[row + END] - base
            count += 1
    return count


@helper
def _slot_of(tx_hash: int, hashes: int, slots: Ints) -> int:
    """Returns the slot that stands for the hash at this address, or else the empty slot where it belongs."""
    slot = get_i64(tx_hash) & len(slots) - 1
    while slots[slot] and not is_equal(tx_hash, hashes + (abs(slots[slot]) - 1) * KEY_BYTES, KEY_BYTES):
        slot = slot + 1 & len(slots) - 1
    return slot


@kernel
def _pair(hashes: int, rows: Ints, group: int, slots: Ints, transactions: Ints, matches: Ints) -> tuple[int, int]:
    """Fills `matches` for the transactions whose hash is one of those at `hashes`, which belong to the envelope `rows`.

    An UNWANTED transaction is matched only in the `group` of wanted envelopes. `slots` is an empty hash table, which
    gets each hash's index plus one, negated once it is paired. Returns the number of pairs made, and the number of
    wanted transactions that still have NO_ENVELOPE.
    """
    paired = missing = 0
    for index in range(len(rows)):
        slots[_slot_of(hashes + index * KEY_BYTES, hashes, slots)] = index + 1
    for number in range(len(matches)):
        if matches[number] == NO_ENVELOPE or (matches[number] == UNWANTED and group == _WANTED_ENVELOPES):
            slot = _slot_of(transactions[number * WIDTH + START], hashes, slots)
            if slots[slot] > 0:
                matches[number], slots[slot] = rows[slots[slot] - 1], -slots[slot]
                paired += 1
            missing += matches[number] == NO_ENVELOPE
    return paired, missing
