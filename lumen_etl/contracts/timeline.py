"""Works out which code a contract had at any moment, from observations of it.

A moment is the start of an operation, numbered `ledger << 32 | transaction << 12 | operation`. Every upgrade emits
an event, so an observation also holds for as far around it as the contract's events were watched without a break.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lumen_etl.chain.addresses import contract_address
from lumen_etl.chain.positions import INDEX_BITS
from lumen_etl.chain.ranges import Ranges

# An executable is a WASM hash in hex, a reference, or one of these.
ASSET, UNKNOWN = "asset", ""
_REFERENCE = "ref:"
_MAX_REFERENCE_BYTES = 1000  # Four times the network's limit on the key that it refers to.


class Observation(NamedTuple):
    first: int
    last: int
    executable: str
    upgrade_index: int | None = None
    """If an upgrade brought this code, the index of its event in the operation before `first`."""


class CodePeriod(NamedTuple):
    first: int
    last: int
    executable: str
    upgrade_index: int | None
    seen: int
    """The first moment that it was sighted at, and not inferred."""


def moment_of(ledger: int, position: int) -> int:
    return ledger << 32 | position >> INDEX_BITS


def end_of(ledger: int) -> int:
    return (ledger + 1 << 32) - 1


def executable_of(xdr: bytes) -> str:
    """Names a ContractExecutable."""
    kind, body = int.from_bytes(xdr[:4]), xdr[4:]
    return body.hex() if kind == 0 else ASSET if kind == 1 else reference(body)


def reference(owner_and_tag: bytes) -> str:
    """Code that is whatever another contract's storage entry says (CAP-85). It has observations of its own."""
    return _REFERENCE + owner_and_tag.hex() if len(owner_and_tag) <= _MAX_REFERENCE_BYTES else UNKNOWN


def is_reference(executable: str) -> bool:
    return executable.startswith(_REFERENCE)


def is_wasm(executable: str) -> bool:
    return executable not in (ASSET, UNKNOWN) and not is_reference(executable)


def reference_xdr(executable: str) -> bytes:
    return bytes.fromhex(executable.removeprefix(_REFERENCE))


def owner_of(executable: str) -> str:
    return contract_address(reference_xdr(executable)[4:36])


def joined(observations: Iterable[Observation], watched: Ranges) -> list[Observation]:
    """In order, with those of one code made into one wherever no upgrade can lie between them."""
    kept: list[Observation] = []
    for observation in sorted(observations, key=lambda s: (s.first, s.upgrade_index is None, s.last, s.executable)):
        if (
            kept
            and kept[-1].executable == observation.executable
            and _reach(kept[-1].last, watched) + 1 >= observation.first
        ):
            kept[-1] = kept[-1]._replace(last=max(kept[-1].last, observation.last))
        else:
            kept.append(observation)
    return kept


def stretches(observations: Iterable[Observation], watched: Ranges, *, backward: bool = True) -> list[CodePeriod]:
    """`backward` is false for a reference, whose changes do not tell what it held before."""
    ordered, found = joined(observations, watched), list[CodePeriod]()
    for observation, following in zip(ordered, [*ordered[1:], None], strict=False):
        first, last = observation.first, _reach(observation.last, watched)
        if backward and (island := watched.span_of(first - 1 >> 32)):
            first = max(island.first << 32, found[-1].last + 1 if found else 0)
        last = min(last, following.first - 1) if following else last
        found.append(CodePeriod(first, last, observation.executable, observation.upgrade_index, observation.first))
    return found


def _reach(moment: int, watched: Ranges) -> int:
    island = watched.span_of(moment + 1 >> 32)
    return end_of(island.last) if island else moment


def through_reference(own: CodePeriod, referred: Iterable[CodePeriod]) -> Iterator[CodePeriod]:
    for other in referred:
        first, last = max(own.first, other.first), min(own.last, other.last)
        if first <= last:
            seen = min(max(own.seen, other.seen), last)
            yield CodePeriod(first, last, other.executable, own.upgrade_index if first == own.first else None, seen)


def executables_at(timeline: Sequence[CodePeriod], ledger: int, position: int) -> list[str]:
    """The code that can have emitted an event, likeliest first; none if it is not known.

    A call that upgrades its contract finishes on the old code, and a later call in that operation runs the new.
    """
    moment = moment_of(ledger, position)
    index = bisect_right(timeline, moment, key=lambda stretch: stretch.first)
    if not index or timeline[index - 1].last < moment:
        return []
    found = [timeline[index - 1].executable]
    for following in timeline[index : index + 1]:
        upgraded = following.first == moment + 1 and following.upgrade_index is not None
        if upgraded and position % (1 << INDEX_BITS) > (following.upgrade_index or 0):
            found.append(following.executable)
    return found
