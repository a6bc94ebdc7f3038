"""Reads the members of selectors, and turns the text of coverage keys back into groups.

A *selector* such as `factory:C…` chooses contracts by a rule, and those that it has matched are its *members*. A
*group* is a selector's first so many members, and its key is text such as `factory:C…#12`.
"""

from collections.abc import Iterable, Mapping
from threading import Lock
from uuid import UUID

from cachetools import LRUCache

from lumen_etl.chain.selectors import is_selector
from lumen_etl.store.coverage.groups import Group, contracts_of, groups_in, keys_of, name_of
from lumen_etl.store.postgres.database import Connection

# Members are only ever appended, so a process fetches each one once. A selector gets a new id when the data is erased.
_numbers_by_selector_id: LRUCache[UUID, Mapping[str, int]] = LRUCache(maxsize=1024)
_cache_lock = Lock()
_NO_MEMBERS: Mapping[str, int] = {}


def resolve_keys(connection: Connection, keys: Iterable[str]) -> dict[str, str]:
    """Returns each key under its text, with groups as `Group`. A selector becomes the group of all its members."""
    resolved = {key: key for key in keys}
    if parts := {key: key.partition("#") for key in resolved if is_selector(key)}:
        query = "select name, id, size from lumen.selectors where name = any(%s)"
        rows = connection.execute(query, [[selector for selector, _, _ in parts.values()]]).fetchall()
        newest = {name: Group(name, size, _read_numbers(connection, name, id_, size)) for name, id_, size in rows}
        for key, (selector, _, size) in parts.items():
            group = newest.get(selector) or Group(selector, 0, _NO_MEMBERS)
            resolved[key] = Group(selector, int(size), group.numbers) if size else group
    return resolved


def expand(connection: Connection, selection: Iterable[str]) -> frozenset[str]:
    """Returns the contracts that a selection of addresses and selectors stands for now. Empty means every contract."""
    return contracts_of(resolve_keys(connection, selection).values())


def unexpanded(selection: Iterable[str]) -> frozenset[str]:
    """Returns what `expand` would in a new database, where no selector has a member yet."""
    return contracts_of(Group(name, 0, _NO_MEMBERS) if is_selector(name) else name for name in selection)


def expand_again(connection: Connection, contracts: frozenset[str]) -> frozenset[str]:
    """Returns these contracts together with the members that their selectors have gained since they were expanded."""
    return expand(connection, map(name_of, keys_of(contracts))) if groups_in(contracts) else contracts


def _read_numbers(connection: Connection, selector: str, selector_id: UUID, size: int) -> Mapping[str, int]:
    """Returns the number of each of a selector's members, for at least the first `size` of them."""
    with _cache_lock:
        numbers = _numbers_by_selector_id.get(selector_id, _NO_MEMBERS)
    if len(numbers) < size:
        query = "select contract_id, number from lumen.members where selector = %s and number > %s order by number"
        numbers = {**numbers, **dict(connection.execute(query, [selector, len(numbers)]).fetchall())}
        with _cache_lock:
            _numbers_by_selector_id[selector_id] = numbers
    return numbers
