"""Defines the groups of contracts that selectors expand to, and sets of contracts that include such groups.

A *selector*, such as `factory:C…`, gains *members* as ledgers are read, and never loses one. They are numbered from 1
in the order in which they were found. A *group* is a selector's first so many members. Coverage is recorded under
*keys*, and a key is a group or one contract, so 10,000 members cost no more rows than one.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import islice
from typing import Self

from lumen_etl.chain.addresses import contract_address
from lumen_etl.chain.selectors import ANY_WASM

# An empty set of contracts means all of them, so a set that matches nothing holds this address, which no contract has.
NO_SUCH_CONTRACT = contract_address(bytes(32))


class Group(str):
    """A selector's first `size` members. Its text, such as `wasm:any#12`, is its key in the coverage tables."""

    selector: str
    size: int
    numbers: Mapping[str, int]
    """Each member's number, in that order. It may also have members that were found after this group's last."""

    def __new__(cls, selector: str, size: int, numbers: Mapping[str, int]) -> Self:
        group = super().__new__(cls, f"{selector}#{size}")
        group.selector, group.size, group.numbers = selector, size, numbers
        return group

    @cached_property
    def contracts(self) -> frozenset[str]:
        return frozenset(islice(self.numbers, self.size))

    def includes(self, key: str) -> bool:
        """Returns whether the key is one of this group's contracts, or the same selector's group and no larger."""
        if isinstance(key, Group):
            return key.selector == self.selector and key.size <= self.size
        return self.numbers.get(key, self.size + 1) <= self.size

    @property
    def description(self) -> str:
        """A phrase such as "12 contracts of factory CABCDE...WXYZ"."""
        kind, _, value = self.selector.partition(":")
        count = f"{self.size:,} {'WASM ' * (self.selector == ANY_WASM)}contract{'s' * (self.size != 1)}"
        return count if self.selector == ANY_WASM else f"{count} of {kind} {value[:6]}...{value[-4:]}"


class Expansion(frozenset[str]):
    """A set of contracts that remembers which groups it was made of. Make one with `contracts_of`."""

    keys: frozenset[str]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expansion) and self.keys == other.keys and super().__eq__(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = frozenset.__hash__


def contracts_of(keys: Iterable[str]) -> frozenset[str]:
    """Returns the contracts that these keys stand for. Of one selector's groups, only the largest counts."""
    keys = frozenset(keys)
    largest = {group.selector: group for group in sorted(groups_in(keys), key=lambda group: group.size)}
    if not largest:
        return keys
    groups = sorted(largest.values())
    # Two databases can have equal keys with other members. The cache keeps `numbers` alive, so their ids stay unique.
    return _expand(keys.difference(groups_in(keys)), tuple(groups), tuple(id(group.numbers) for group in groups))


@lru_cache(maxsize=16)
def _expand(named: frozenset[str], groups: tuple[Group, ...], _: tuple[int, ...]) -> Expansion:
    expansion = Expansion(named.union(*(group.contracts for group in groups)) or [NO_SUCH_CONTRACT])
    expansion.keys = named.union(groups)
    return expansion


def keys_of(contracts: Collection[str]) -> Collection[str]:
    """Returns the groups and the single contracts that a set of contracts was made of."""
    return contracts.keys if isinstance(contracts, Expansion) else contracts


def groups_in(contracts: Collection[str]) -> list[Group]:
    """Returns the groups among some keys, or those that a set of contracts was made of."""
    return sorted(key for key in keys_of(contracts) if isinstance(key, Group))


def name_of(key: str) -> str:
    """Returns the selector of a group, and any other key as it is."""
    return key.selector if isinstance(key, Group) else key


def label_of(key: str) -> str:
    """Returns a contract's address, or a group's description."""
    return key.description if isinstance(key, Group) else key


def keys_within(key: str, contracts: frozenset[str]) -> Collection[str]:
    """Returns keys for those of a key's contracts that are among `contracts`, using groups wherever they fit."""
    if not isinstance(key, Group):
        return [key] if key in contracts else []
    groups = groups_in(contracts)
    if any(group.includes(key) for group in groups) or (key.size and key.contracts <= contracts):
        return [key]
    inside = [group for group in groups if key.includes(group) or (group.size and group.contracts <= key.contracts)]
    return [*inside, *(key.contracts & contracts).difference(*(group.contracts for group in inside))]
