"""The stored observations of contracts' code, and the versions that follow from them."""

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

Observations = Mapping[str, Iterable[Observation]]  # By contract, or by reference.


class ContractVersion(NamedTuple):
    version: int
    wasm_hash: str
    ledger: int
    observed_at: datetime


class _StoredVersion(NamedTuple):
    contract: str
    version: int
    wasm_hash: str
    anchor: int
    """A moment in its run, by which it keeps its `observed_at` when the run grows or is split."""
    seen: int
    observed_at: datetime | None


def versions(connection: Connection, contract: str) -> list[ContractVersion]:
    """Oldest first, by ledger."""
    query = """select version, wasm_hash, seen >> 32, observed_at from lumen.versions
               where contract_id = %s order by version"""
    return [ContractVersion(*row) for row in connection.execute(query, [contract])]


def timelines(connection: Connection, contracts: Collection[str]) -> dict[str, list[CodePeriod]]:
    return _resolve(connection, _read(connection, contracts))


def settle(connection: Connection) -> None:
    """Gives versions to the observations that a migration found."""
    if scalar(connection, "select exists (select from lumen.sightings where is_new)"):
        with publishing(connection):
            record(connection, {})


def record(connection: Connection, observations: Observations) -> None:
    """Call it under the publish lock, once the coverage of the ledgers that they are from is recorded."""
    _insert(connection, observations, is_new=True)
    subjects = {subject for (subject,) in connection.execute("select subject from lumen.sightings where is_new")}
    if references := list(filter(is_reference, subjects)):
        query = "select subject from lumen.sightings where starts_with(executable, 'ref:') and executable = any(%s)"
        subjects |= {subject for (subject,) in connection.execute(query, [references])}
    if subjects:
        held = _read(connection, subjects)
        connection.execute("delete from lumen.sightings where subject = any(%s)", [list(subjects)])
        _insert(
            connection, {subject: timeline.merge_observations(*known) for subject, known in held.items()}, is_new=False
        )
        _number(connection, _resolve(connection, {s: known for s, known in held.items() if not is_reference(s)}))


def _insert(connection: Connection, observations: Observations, *, is_new: bool) -> None:
    if rows := [(subject, *observation) for subject, own in observations.items() for observation in own]:
        connection.execute(
            """insert into lumen.sightings
               select *, %s from unnest(%b::text[], %b::int8[], %b::int8[], %b::text[], %s::int4[])
               on conflict do nothing""",
            [is_new, *_columns(rows)],
        )


def _columns(rows: list[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


def _read(connection: Connection, subjects: Collection[str]) -> dict[str, tuple[list[Observation], Ranges]]:
    """Each subject's observations, and the ledgers in which a change of its code would have been seen."""
    observations = defaultdict(list)
    query = "select subject, first, last, executable, upgrade_index from lumen.sightings where subject = any(%s)"
    for subject, *fields in connection.execute(query, [list(subjects)]):
        observations[subject].append(Observation(*fields))
    owners = {subject: timeline.owner_of(subject) for subject in observations if is_reference(subject)}
    by_events = watched_ledgers(connection, EVENTS, observations.keys() - owners.keys())
    by_changes = watched_ledgers(connection, CHANGES, set(owners.values()))
    return {s: (own, by_changes[owners[s]] if s in owners else by_events[s]) for s, own in observations.items()}


def _resolve(
    connection: Connection, held: Mapping[str, tuple[list[Observation], Ranges]]
) -> dict[str, list[CodePeriod]]:
    own = {contract: timeline.code_periods(*known) for contract, known in held.items()}
    if references := {s.executable for stretches in own.values() for s in stretches if is_reference(s.executable)}:
        referred = {
            s: timeline.code_periods(*known, backward=False) for s, known in _read(connection, references).items()
        }
        for contract, stretches in own.items():
            own[contract] = [
                resolved
                for stretch in stretches
                for resolved in (
                    timeline.through_reference(stretch, referred.get(stretch.executable, ()))
                    if stretch.executable in references
                    else [stretch]
                )
            ]
    return own


def _number(connection: Connection, by_contract: Mapping[str, list[CodePeriod]]) -> None:
    """Numbers each contract's runs of one WASM from 1, in chain order. So older code moves the later numbers up."""
    held = defaultdict(list)
    query = """select contract_id, version, wasm_hash, anchor, seen, observed_at from lumen.versions
               where contract_id = any(%s) order by version"""
    for row in connection.execute(query, [list(by_contract)]):
        held[row[0]].append(_StoredVersion(*row))
    changed: dict[str, list[_StoredVersion]] = {}
    for contract, stretches in by_contract.items():
        rows: list[_StoredVersion] = []
        for wasm_hash, group in groupby((s for s in stretches if is_wasm(s.executable)), lambda s: s.executable):
            run = list(group)
            new = _StoredVersion(contract, len(rows) + 1, wasm_hash, run[0].seen, run[0].seen, None)
            known = (v for v in held[contract] if v.wasm_hash == wasm_hash and run[0].first <= v.anchor <= run[-1].last)
            rows.append(next(known, new)._replace(version=new.version, seen=new.seen))
        if rows != held[contract]:
            changed[contract] = rows
    if changed:
        connection.execute("delete from lumen.versions where contract_id = any(%s)", [list(changed)])
    if rows := [row for own in changed.values() for row in own]:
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
