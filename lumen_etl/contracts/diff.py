"""Compares two interfaces by their signatures. Docs are not compared."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lumen_etl.contracts.spec import Definition, Enum, Event, Function, Interface, Record, Union

Entry = Function | Event | Definition


def signature(entry: Entry) -> str:
    match entry:
        case Function():
            return f"{entry.name}({_listed(f'{i.name}: {i.type}' for i in entry.inputs)}) -> {entry.result}"
        case Event():
            params = _listed(f"{p.name}: {p.type} @{p.location}" for p in entry.params)
            return f"{entry.name}({params}) [{entry.data_format}]"
        case Record():
            return f"struct {entry.name} {{ {_listed(f'{f.name}: {f.type}' for f in entry.fields)} }}"
        case Union():
            cases = (f"{case.name}({_listed(case.types)})" if case.types else case.name for case in entry.cases)
            return f"union {entry.name} {{ {_listed(cases)} }}"
        case Enum():
            cases = (f"{name} = {number}" for name, number in entry.cases)
            return f"{'error ' * entry.is_error}enum {entry.name} {{ {_listed(cases)} }}"


def diff(old: Interface, new: Interface) -> dict[str, Any]:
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


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _compare(old: Iterable[Entry], new: Iterable[Entry]) -> dict[str, list[Any]]:
    before, after = _by_name(old), _by_name(new)
    changes: dict[str, list[Any]] = {"added": [], "removed": [], "changed": []}
    for name in sorted(before.keys() | after.keys()):
        gone = [entry for text, entry in before[name].items() if text not in after[name]]
        come = [entry for text, entry in after[name].items() if text not in before[name]]
        for was, now in zip(gone, come, strict=False):
            spell = signature if _prefix(was) == _prefix(now) else _in_full
            changes["changed"].append({"name": name, "from": spell(was), "to": spell(now)})
        changes["removed"] += map(signature, gone[len(come) :])
        changes["added"] += map(signature, come[len(gone) :])
    return changes


def _by_name(entries: Iterable[Entry]) -> dict[str, dict[str, Entry]]:
    """And then by signature, since libraries that a contract links can each declare the same name."""
    named: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        named[entry.name].setdefault(_in_full(entry), entry)
    return named


def _prefix(entry: Entry) -> str:
    return f" topics ({_listed(entry.prefix_topics)})" if isinstance(entry, Event) else ""


def _in_full(entry: Entry) -> str:
    return signature(entry) + _prefix(entry)
