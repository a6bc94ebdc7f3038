"""Works out which code a contract ran at any moment, from the places where its code was observed.

A *moment* is the start of an operation, numbered `ledger << 32 | transaction << 12 | operation`. The *watched* ledgers
are those for which all of the contract's events are stored. Every upgrade emits an event, so an observation also holds
for as far around it as the ledgers were watched without a break.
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
    """Says that a contract ran this executable from the moment `first` to the moment `last`."""

    first: int
    last: int
    executable: str
    upgrade_index: int | None = None
    """If an upgrade brought this code, the index of its event in the operation before `first`."""


class CodePeriod(NamedTuple):
    """An observation that has been extended over the watched ledgers around it."""

    first: int
    last: int
    executable: str
    upgrade_index: int | None
    seen: int
    """The first moment at which the code was observed, and not merely inferred."""


def moment_of(ledger: int, position: int) -> int:
    """Returns the moment of the operation that holds a row."""
    return ledger << 32 | position >> INDEX_BITS


def end_of(ledger: int) -> int:
    """Returns the last moment of a ledger."""
    return (ledger + 1 << 32) - 1


def executable_of(xdr: bytes) -> str:
    """Returns the name of a ContractExecutable: a WASM hash in hex, ASSET, or a reference."""
    kind, body = int.from_bytes(xdr[:4]), xdr[4:]
    return body.hex() if kind == 0 else ASSET if kind == 1 else reference(body)


def reference(owner_and_tag: bytes) -> str:
    """Returns the name of a reference: code that another contract's storage entry chooses (CAP-85).

    A reference has observations of its own, which say what it pointed to.
    """
    return _REFERENCE + owner_and_tag.hex() if len(owner_and_tag) <= _MAX_REFERENCE_BYTES else UNKNOWN


def is_reference(executable: str) -> bool:
    return executable.startswith(_REFERENCE)


def is_wasm(executable: str) -> bool:
    return executable not in (ASSET, UNKNOWN) and not is_reference(executable)


def reference_xdr(executable: str) -> bytes:
    return bytes.fromhex(executable.removeprefix(_REFERENCE))


def owner_of(executable: str) -> str:
    """Returns the address of the contract whose storage a reference points into."""
    return contract_address(reference_xdr(executable)[4:36])


def merge_observations(observations: Iterable[Observation], watched: Ranges) -> list[Observation]:
    """Sorts observations, and merges those of the same code wherever no upgrade can lie between them."""
    kept: list[Observation] = []
    for observation in sorted(observations, key=lambda s: (s.first, s.upgrade_index is None, s.last, s.executable)):
        if (
            kept
            and kept[-1].executable == observation.executable
            and _watched_until(kept[-1].last, watched) + 1 >= observation.first
        ):
            kept[-1] = kept[-1]._replace(last=max(kept[-1].last, observation.last))
        else:
            kept.append(observation)
    return kept


def code_periods(observations: Iterable[Observation], watched: Ranges, *, backward: bool = True) -> list[CodePeriod]:
    """Returns a contract's timeline: its observations, each extended over the watched ledgers around it.

    `backward` also extends them into the past. It is false for a reference, whose changes do not tell what it held
    before.
    """
    ordered, found = merge_observations(observations, watched), list[CodePeriod]()
    for observation, following in zip(ordered, [*ordered[1:], None], strict=False):
        first, last = observation.first, _watched_until(observation.last, watched)
        if backward and (watched_span := watched.span_of(first - 1 >> 32)):
            first = max(watched_span.first << 32, found[-1].last + 1 if found else 0)
        last = min(last, following.first - 1) if following else last
        found.append(CodePeriod(first, last, observation.executable, observation.upgrade_index, observation.first))
    return found


def _watched_until(moment: int, watched: Ranges) -> int:
    """Returns the last moment of the unbroken watched ledgers that follow this moment, or the moment itself."""
    watched_span = watched.span_of(moment + 1 >> 32)
    return end_of(watched_span.last) if watched_span else moment


def through_reference(period: CodePeriod, targets: Iterable[CodePeriod]) -> Iterator[CodePeriod]:
    """Splits a period in which a contract ran a reference into the periods of the code that it pointed to."""
    for other in targets:
        first, last = max(period.first, other.first), min(period.last, other.last)
        if first <= last:
            seen = min(max(period.seen, other.seen), last)
            yield CodePeriod(
                first, last, other.executable, period.upgrade_index if first == period.first else None, seen
            )


def executables_at(timeline: Sequence[CodePeriod], ledger: int, position: int) -> list[str]:
    """Returns the executables that can have emitted an event, the likeliest first, or none if that is not known.

    A call that upgrades its contract finishes on the old code, and a later call in that operation runs the new.
    """
    moment = moment_of(ledger, position)
    index = bisect_right(timeline, moment, key=lambda period: period.first)
    if not index or timeline[index - 1].last < moment:
        return []
    found = [timeline[index - 1].executable]
    for following in timeline[index : index + 1]:
        upgraded = following.first == moment + 1 and following.upgrade_index is not None
        if upgraded and position % (1 << INDEX_BITS) > (following.upgrade_index or 0):
            found.append(following.executable)
    return found
