"""Stores observations of contracts' code, and the numbered versions that follow from them.

An *observation* is a place where some code was seen, and is kept in `lumen.sightings`. Its *subject* is a contract, or
a *reference*: a storage entry through which one contract chooses the code of others. A *moment* is the start of an
operation, as `contracts.timeline` numbers them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

from lumen_etl.chain.ranges import Ranges
from lumen_etl.contracts import timeline
from lumen_etl.contracts.timeline import CodePeriod, Observation, is_reference, is_wasm
from lumen_etl.store.coverage.records import watched_ledgers
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.tables import CHANGES, EVENTS

Observations = Mapping[str, Iterable[Observation]]  # Each key is a contract's address or a reference to code.


class ContractVersion(NamedTuple):
    """One WASM that a contract ran. `ledger` is where it was first seen, and `observed_at` is when that was stored."""

    version: int
    wasm_hash: str
    ledger: int
    observed_at: datetime


class _StoredVersion(NamedTuple):
    """A row of `lumen.versions`. It stands for a *run*, consecutive periods in which a contract had the same WASM."""

    contract: str
    version: int
    wasm_hash: str
    anchor: int
    """A moment in the run, which identifies the version so that it keeps `observed_at` if the run grows or is split."""
    seen: int
    """The first moment at which the code was observed."""
    observed_at: datetime | None


def versions(connection: Connection, contract: str) -> list[ContractVersion]:
    """Returns a contract's versions, oldest first."""
    query = """select version, wasm_hash, seen >> 32, observed_at from lumen.versions
               where contract_id = %s order by version"""
    return [ContractVersion(*row) for row in connection.execute(query, [contract])]


def timelines(connection: Connection, contracts: Collection[str]) -> dict[str, list[CodePeriod]]:
    """Returns, by contract, the periods in which its code is known. A contract with no observations is left out."""
    return _to_timelines(connection, _read_observations(connection, contracts))


def version_migrated_observations(connection: Connection) -> None:
    """Gives versions to the observations that a migration stored, if there are any."""
    if scalar(connection, "select exists (select from lumen.sightings where is_new)"):
        with publishing(connection):
            record(connection, {})


def record(connection: Connection, observations: Observations) -> None:
    """Stores observations, merges them with their subjects' earlier ones, and renumbers the affected versions.

    Call it under the publish lock, after recording the coverage of the ledgers that they are from.
    """
    _insert(connection, observations, is_new=True)
    subjects = {subject for (subject,) in connection.execute("select subject from lumen.sightings where is_new")}
    if references := list(filter(is_reference, subjects)):
        query = "select subject from lumen.sightings where starts_with(executable, 'ref:') and executable = any(%s)"
        subjects |= {subject for (subject,) in connection.execute(query, [references])}
    if subjects:
        stored = _read_observations(connection, subjects)
        connection.execute("delete from lumen.sightings where subject = any(%s)", [list(subjects)])
        merged = {subject: timeline.merge_observations(*known) for subject, known in stored.items()}
        _insert(connection, merged, is_new=False)
        contracts = {subject: known for subject, known in stored.items() if not is_reference(subject)}
        _number_versions(connection, _to_timelines(connection, contracts))


def _insert(connection: Connection, observations: Observations, *, is_new: bool) -> None:
    """Inserts observations. `is_new` marks them as not yet merged or given versions."""
    if rows := [(subject, *observation) for subject, seen in observations.items() for observation in seen]:
        connection.execute(
            """insert into lumen.sightings
               select *, %s from unnest(%b::text[], %b::int8[], %b::int8[], %b::text[], %s::int4[])
               on conflict do nothing""",
            [is_new, *_columns(rows)],
        )


def _columns(rows: list[Any]) -> list[list[Any]]:
    """Turns a list of rows into a list of columns, for `unnest`."""
    return [list(column) for column in zip(*rows, strict=True)]


def _read_observations(
    connection: Connection, subjects: Collection[str]
) -> dict[str, tuple[list[Observation], Ranges]]:
    """Returns each subject's observations, and the ledgers in which a change of its code would have been seen."""
    observations = defaultdict(list)
    query = "select subject, first, last, executable, upgrade_index from lumen.sightings where subject = any(%s)"
    for subject, *fields in connection.execute(query, [list(subjects)]):
        observations[subject].append(Observation(*fields))
    owners = {subject: timeline.owner_of(subject) for subject in observations if is_reference(subject)}
    by_events = watched_ledgers(connection, EVENTS, observations.keys() - owners.keys())
    by_changes = watched_ledgers(connection, CHANGES, set(owners.values()))
    return {
        subject: (seen, by_changes[owners[subject]] if subject in owners else by_events[subject])
        for subject, seen in observations.items()
    }


def _to_timelines(
    connection: Connection, stored: Mapping[str, tuple[list[Observation], Ranges]]
) -> dict[str, list[CodePeriod]]:
    """Turns each contract's observations into a timeline, replacing each reference with the code that it pointed to."""
    by_contract = {contract: timeline.code_periods(*known) for contract, known in stored.items()}
    references = {p.executable for periods in by_contract.values() for p in periods if is_reference(p.executable)}
    if not references:
        return by_contract
    targets = {
        reference: timeline.code_periods(*known, backward=False)
        for reference, known in _read_observations(connection, references).items()
    }
    resolved: dict[str, list[CodePeriod]] = {contract: [] for contract in by_contract}
    for contract, periods in by_contract.items():
        for period in periods:
            if period.executable in references:
                resolved[contract] += timeline.through_reference(period, targets.get(period.executable, ()))
            else:
                resolved[contract].append(period)
    return resolved


def _number_versions(connection: Connection, by_contract: Mapping[str, list[CodePeriod]]) -> None:
    """Numbers each contract's runs of one WASM from 1, in chain order, and queues new WASM to be fetched.

    Finding older code therefore raises the numbers of the later versions.
    """
    stored = defaultdict(list)
    query = """select contract_id, version, wasm_hash, anchor, seen, observed_at from lumen.versions
               where contract_id = any(%s) order by version"""
    for row in connection.execute(query, [list(by_contract)]):
        stored[row[0]].append(_StoredVersion(*row))
    changed: dict[str, list[_StoredVersion]] = {}
    for contract, periods in by_contract.items():
        rows: list[_StoredVersion] = []
        for wasm_hash, group in groupby((p for p in periods if is_wasm(p.executable)), lambda p: p.executable):
            run = list(group)
            new = _StoredVersion(contract, len(rows) + 1, wasm_hash, run[0].seen, run[0].seen, None)
            same_code = (version for version in stored[contract] if version.wasm_hash == wasm_hash)
            known = (version for version in same_code if run[0].first <= version.anchor <= run[-1].last)
            rows.append(next(known, new)._replace(version=new.version, seen=new.seen))
        if rows != stored[contract]:
            changed[contract] = rows
    if changed:
        connection.execute("delete from lumen.versions where contract_id = any(%s)", [list(changed)])
    if rows := [row for numbered in changed.values() for row in numbered]:
        connection.execute(
            """insert into lumen.versions
               select contract_id, version, wasm_hash, anchor, seen, coalesce(observed_at, now())
               from unnest(%b::text[], %b::int4[], %b::text[], %b::int8[], %b::int8[], %s::timestamptz[])
                   as given (contract_id, version, wasm_hash, anchor, seen, observed_at)""",
            _columns(rows),
        )
        connection.execute(
            "insert into lumen.specs (wasm_hash) select unnest(%s::text[]) on conflict do nothing",
            [sorted({row.wasm_hash for row in rows})],
        )
