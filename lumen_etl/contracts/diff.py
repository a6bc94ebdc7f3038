"""Compares two interfaces by their signatures. Docs are not compared."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lumen_etl.contracts.spec import Definition, Enum, Event, Function, Interface, Record, Union

Entry = Function | Event | Definition


def signature(entry: Entry) -> str:
    """Returns a function, event or type as one line of Rust-like text."""
    match entry:
        case Function():
            return f"{entry.name}({_comma_separated(f'{i.name}: {i.type}' for i in entry.inputs)}) -> {entry.result}"
        case Event():
            params = _comma_separated(f"{p.name}: {p.type} @{p.location}" for p in entry.params)
            return f"{entry.name}({params}) [{entry.data_format}]"
        case Record():
            return f"struct {entry.name} {{ {_comma_separated(f'{f.name}: {f.type}' for f in entry.fields)} }}"
        case Union():
            cases = (
                f"{case.name}({_comma_separated(case.types)})" if case.types else case.name for case in entry.cases
            )
            return f"union {entry.name} {{ {_comma_separated(cases)} }}"
        case Enum():
            cases = (f"{name} = {number}" for name, number in entry.cases)
            return f"{'error ' * entry.is_error}enum {entry.name} {{ {_comma_separated(cases)} }}"


def diff(old: Interface, new: Interface) -> dict[str, Any]:
    """Returns the functions, events and types that were added, removed or changed, in the shape that the API gives.

    Any removal or change counts as breaking.
    """
    kinds = {
        "function": _compare(old.functions, new.functions),
        "event": _compare(old.events, new.events),
        "type": _compare(old.definitions, new.definitions),
    }
    summary = []
    for kind, changes in kinds.items():
        summary += [f"removed {kind} {removed}" for removed in changes["removed"]]
        summary += [f"changed {kind} {c['name']}: {c['from']} became {c['to']}" for c in changes["changed"]]
        summary += [f"added {kind} {added}" for added in changes["added"]]
    breaking = any(changes["removed"] or changes["changed"] for changes in kinds.values())
    return {"breaking": breaking, "summary": summary, **{f"{kind}s": changes for kind, changes in kinds.items()}}


def _comma_separated(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _compare(old: Iterable[Entry], new: Iterable[Entry]) -> dict[str, list[Any]]:
    """Sorts entries into added, removed and changed. An entry has changed if its name has another signature."""
    before, after = _by_name(old), _by_name(new)
    changes: dict[str, list[Any]] = {"added": [], "removed": [], "changed": []}
    for name in sorted(before.keys() | after.keys()):
        removed_entries = [entry for text, entry in before[name].items() if text not in after[name]]
        added_entries = [entry for text, entry in after[name].items() if text not in before[name]]
        for was, now in zip(removed_entries, added_entries, strict=False):
            describe = signature if _prefix(was) == _prefix(now) else _full_signature
            changes["changed"].append({"name": name, "from": describe(was), "to": describe(now)})
        changes["removed"] += map(signature, removed_entries[len(added_entries) :])
        changes["added"] += map(signature, added_entries[len(removed_entries) :])
    return changes


def _by_name(entries: Iterable[Entry]) -> dict[str, dict[str, Entry]]:
    """Groups entries by name and then by signature, since a contract's libraries can each declare the same name."""
    named: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        named[entry.name].setdefault(_full_signature(entry), entry)
    return named


def _prefix(entry: Entry) -> str:
    """Returns an event's fixed leading topics as text, and nothing for any other entry."""
    return f" topics ({_comma_separated(entry.prefix_topics)})" if isinstance(entry, Event) else ""


def _full_signature(entry: Entry) -> str:
    return signature(entry) + _prefix(entry)
