"""Describes what each selector, such as `--factory C…`, has expanded to. The contracts it matched are its members."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from lumen_etl.chain.selectors import ANY_WASM, FACTORY, option_for
from lumen_etl.cli.status.text import wrap
from lumen_etl.store.coverage.groups import Group, groups_in
from lumen_etl.store.coverage.members import resolve_keys
from lumen_etl.store.coverage.surveys import SelectorStatus, read_selectors
from lumen_etl.store.postgres.database import Connection

_MEMBERS_SHOWN = 3


def _read(connection: Connection) -> Iterator[tuple[SelectorStatus, Group]]:
    statuses = read_selectors(connection)
    return ((statuses[group.selector], group) for group in groups_in(resolve_keys(connection, statuses).values()))


def describe_selectors(connection: Connection, only: Collection[str] | None = None) -> Iterator[str]:
    """Yields some lines for each selector that has been used, or for those of them that are in `only`."""
    for status, group in _read(connection):
        if only is not None and status.selector not in only:
            continue
        yield f"{option_for(status.selector)}: {group.size:,} contract{'s' * (group.size != 1)}"
        yield from (f"  {contract}" for contract in islice(group.numbers, min(group.size, _MEMBERS_SHOWN)))
        if group.size > _MEMBERS_SHOWN:
            yield f"  and {group.size - _MEMBERS_SHOWN:,} more; `lumen-etl status --json` lists them all"
        if status.selector == ANY_WASM:
            yield "  Classic tokens are not indexed."
        elif status.unsearched:
            remedy = "an --extract of them" if status.selector.startswith(FACTORY) else "`lumen-etl snapshot`"
            notice = f"Contracts deployed in ledgers {status.unsearched} may be missing, as those were not read."
            yield from wrap(f"{notice} A backfill of those ledgers finds them, and so does {remedy}.", "  ", "  ")


def selectors_as_json(connection: Connection) -> dict[str, Any]:
    return {
        status.selector: {"contracts": sorted(group.contracts), "unsearched": status.unsearched}
        for status, group in _read(connection)
    }
