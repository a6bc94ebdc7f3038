"""Replays a lake over RPC with every reply built beforehand, and joins its ledgers into larger ones."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from stellar_sdk import xdr

from lumen_etl.chain.networks import Network
from lumen_etl.native.slices import address_of, scratch
from lumen_etl.testing import DevRpc
from lumen_etl.testing.rpc_methods import header_entry
from lumen_etl.xdr import records, walker
from lumen_etl.xdr.program import Program, compile_type


@dataclass
class Replay:
    """Ledgers in memory, of which those up to `latest` have closed."""

    network: Network
    first: int
    metas: Sequence[bytes] = field(repr=False)
    latest: int

    def meta(self, sequence: int) -> bytes:
        return self.metas[sequence - self.first]


class PreparedRpc(DevRpc):
    """A dev network that only copies bytes to answer `getLedgers`, since a real server has cores of its own."""

    def __init__(self, replay: Replay) -> None:
        super().__init__(replay, node_seed=None)
        self.max_response_bytes = None
        self.found_at: dict[int, float] = {}
        """For each ledger, when the first poll that reported it came in."""
        self._replay, self._ledgers = replay, {}
        closed, replay.latest = replay.latest, replay.first + len(replay.metas) - 1
        for sequence in range(replay.first, replay.latest + 1):
            page = super().answer("getLedgers", {"startLedger": sequence, "pagination": {"limit": 1}})
            self._ledgers[sequence] = page["ledgers"][0]
        super().answer("getLedgerEntries", {"keys": [_ANY_KEY]})  # This makes it work out the contracts' state.
        replay.latest = closed

    def answer(self, method: str, params: Any) -> dict[str, Any]:
        now = time.perf_counter()
        if method == "getLedgers":
            first = params["startLedger"]
            last = min(first + params["pagination"]["limit"] - 1, self._replay.latest)
            if self._replay.first <= first <= last:
                return {"ledgers": [self._ledgers[sequence] for sequence in range(first, last + 1)]}
        result = super().answer(method, params)
        if method == "getHealth":
            for sequence in range(self._replay.first, result["latestLedger"] + 1):
                self.found_at.setdefault(sequence, now)
        return result


_ANY_KEY = xdr.LedgerKey(
    xdr.LedgerEntryType.CONTRACT_CODE, contract_code=xdr.LedgerKeyContractCode(xdr.Hash(bytes(32)))
).to_xdr()


@dataclass(frozen=True)
class Parts:
    """A LedgerCloseMeta of version 1 or 2, cut around its header and its two lists of transactions."""

    start: bytes
    header: bytes
    phase_count: int
    phases: bytes
    """The transaction set's phases, which hold the envelopes."""
    transaction_count: int
    results: bytes
    """Each transaction's result and meta."""
    end: bytes

    @classmethod
    def of(cls, meta: bytes) -> "Parts":
        header = header_entry(meta)
        header_at = meta.index(header)
        set_at = header_at + len(header)
        phases_at, results_at = set_at + 4 + 32, _skip(meta, set_at, "GeneralizedTransactionSet")
        count, end = int.from_bytes(meta[results_at : results_at + 4]), results_at + 4
        for _ in range(count):
            end = _skip(meta, end, "TransactionResultMetaV1" if meta[3] == 2 else "TransactionResultMeta")
        phase_count, phases = int.from_bytes(meta[phases_at : phases_at + 4]), meta[phases_at + 4 : results_at]
        return cls(meta[:header_at], header, phase_count, phases, count, meta[results_at + 4 : end], meta[end:])


def joined(parts: Sequence[Parts], before: bytes) -> bytes:
    """Returns a ledger that has all the transactions of `parts`, and follows the ledger `before` a second later."""
    entry = xdr.LedgerHeaderHistoryEntry.from_xdr_bytes(header_entry(before))
    header, parent = entry.header, entry.hash
    header.previous_ledger_hash = parent
    header.ledger_seq.uint32 += 1
    header.scp_value.close_time.time_point.uint64 += 1
    entry.hash = xdr.Hash(hashlib.sha256(header.to_xdr_bytes()).digest())
    return b"".join(
        [
            parts[0].start,
            entry.to_xdr_bytes(),
            (1).to_bytes(4) + parent.hash,
            sum(part.phase_count for part in parts).to_bytes(4),
            *(part.phases for part in parts),
            sum(part.transaction_count for part in parts).to_bytes(4),
            *(part.results for part in parts),
            parts[0].end,
        ]
    )


@cache
def _program(type_name: str) -> Program:
    return compile_type(type_name, {})


def _skip(meta: bytes, start: int, type_name: str) -> int:
    """Returns the offset after the value of this XDR type that begins at `start`."""
    program, base = _program(type_name), address_of(np.frombuffer(meta, np.uint8))
    stack, marks = scratch(walker.STACK_SLOTS), scratch(1)
    end = records.walk_ledger(program.code, program.entry, base + start, base + len(meta), stack, marks)
    assert end > 0, f"the lake has no {type_name} where one should be"
    return end - base
