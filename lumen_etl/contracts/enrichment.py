"""Enriches an event: finds the declaration in its contract's interface that describes it, and names its parameters."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any

from lumen_etl.chain.networks import Network
from lumen_etl.contracts.naming import name_parts
from lumen_etl.contracts.spec import Event, Field, Interface, Type
from lumen_etl.contracts.value_types import TAGS, tags_of
from lumen_etl.xdr import tags

Enriched = dict[str, Any]

_CONTAINERS = {"vec": tags.VEC, "map": tags.MAP}
_PLACEHOLDER = re.compile(r'"\\u0000([0-9]+)"')
_MUXED_AMOUNT = re.compile(r'\{"amount":("-?[0-9]+"),"to_muxed_id":("[^"\\]*")\}')
_TEXTS = (tags.SYMBOL, tags.STRING)


@dataclass(slots=True)
class DecodedEvent:
    """An event's decoded topics and value, with the ScVal tags that JSON does not keep."""

    topics: list[Any]
    value: Any
    topic_tags: tuple[int, ...]
    value_tag: int

    @classmethod
    def of(cls, topics: list[Any], value: Any, topic_xdrs: Sequence[bytes], value_xdr: bytes) -> "DecodedEvent":
        return cls(topics, value, tuple([xdr[3] for xdr in topic_xdrs]), value_xdr[3])


def enrich(interface: Interface, event: DecodedEvent) -> Enriched | None:
    """Returns the event's name and named parameters, or None if the interface declares no such event."""
    # A declared topic is a Symbol, so more than 32 characters cannot match, and would only swell the cache.
    first_topics = zip(event.topics[:2], event.topic_tags, strict=False)
    leading = tuple([topic if tag in _TEXTS and len(topic) <= 32 else None for topic, tag in first_topics])
    candidates = _candidates(interface, leading, event.topic_tags, event.value_tag)
    if not candidates:
        return None
    chosen = candidates[0]
    if len(candidates) > 1:
        chosen = next((candidate for candidate in candidates if candidate.fits_exactly(event.value)), chosen)
    return chosen.read(interface, event)


def enrich_asset_event(network: Network, contract: str, event: DecodedEvent) -> Enriched | None:
    """Enriches an event of a Stellar Asset Contract, which has no interface of its own. Otherwise returns None.

    A contract is one if its address derives from the asset that its event's last topic names.
    """
    if event.topic_tags[-1:] == (tags.STRING,) and network.asset_contract(event.topics[-1]) == contract:
        return enrich(_ASSET, DecodedEvent(event.topics[:-1], event.value, event.topic_tags[:-1], event.value_tag))
    return enrich(_FEES, event) if contract == network.asset_contract("native") else None


@lru_cache(maxsize=16_384)
def asset_template(
    passphrase: str, contract: str, name: str, count: int, asset: bytes, value_tag: int
) -> Callable[[str, str], str | None] | None:
    """Returns a function that gives the JSON of what `enrich_asset_event` would, five times as quickly.

    The function takes the JSON of an event's topics and of its value, and fills them into a template without parsing
    them. It returns None for an event that does not fit. `name` is the first topic, `count` the number of topics, and
    `asset` the last topic's XDR if it is a String. The result is None if such events have no template.
    """
    if value_tag == tags.VEC:
        return None
    is_map = value_tag == tags.MAP
    *of_topics, amount, muxed_id = (f"\0{index}" for index in range(count + 2))
    topics, topic_tags = [name, *of_topics[1:]], [tags.SYMBOL] + [tags.ADDRESS] * (count - 1)
    if asset:
        topics[-1], topic_tags[-1] = asset[8 : 8 + int.from_bytes(asset[4:8])].decode(errors="replace"), tags.STRING
    value = {"amount": amount, "to_muxed_id": muxed_id} if is_map else amount
    found = enrich_asset_event(Network(passphrase), contract, DecodedEvent(topics, value, tuple(topic_tags), value_tag))
    if not found:
        return None
    # The template is the fixed texts, with the number of a topic or of a part of the value between each two.
    template = _PLACEHOLDER.split(json.dumps(found, separators=(",", ":")))
    fixed, first_fixed = template[::2], count + (2 if is_map else 1)
    pick = itemgetter(*(int(part) if place % 2 else first_fixed + place // 2 for place, part in enumerate(template)))

    def fill(topics_json: str, value_json: str) -> str | None:
        if len(texts := topics_json[1:-1].split(",")) != count:
            return None
        if not is_map:
            texts.append(value_json)
        elif parts := _MUXED_AMOUNT.fullmatch(value_json):
            texts += parts.groups()
        else:
            return None
        texts += fixed
        return "".join(pick(texts))

    return fill


def places_of(interfaces: Iterable[Interface], param: str) -> set[tuple[str | None, int | None]]:
    """Returns where a parameter of this name can occur, in these interfaces and in asset contracts' events.

    Each result is an event's first topic, and the index of the topic that holds the parameter (None if the data does).
    """
    return {
        (next(iter(entry.prefix_topics), None), place if field.is_topic else None)
        for interface in (*interfaces, _ASSET, _FEES)
        for entry in interface.events
        for field, _, place, _ in _Candidate(entry).places
        if field.name == param
    }


class _Candidate:
    """One event declaration, prepared for matching.

    For each parameter, `places` holds the parameter, its type's name, its index among the topics or in the data, and
    whether its value has parts to name.
    """

    def __init__(self, entry: Event) -> None:
        self.entry = entry
        self.topics = [param for param in entry.params if param.is_topic]
        self.data = [param for param in entry.params if not param.is_topic]
        topic_places, data_places = iter(range(len(entry.prefix_topics), 1 << 30)), iter(range(len(self.data)))
        self.places = [
            (p, str(p.type), next(topic_places if p.is_topic else data_places), p.type.kind not in _PLAIN)
            for p in entry.params
        ]

    def fits_exactly(self, value: Any) -> bool:
        """Tells whether an event's data has the declared parameters, with none missing and none extra."""
        if self.entry.data_format == "map":
            required = {param.name for param in self.data if param.type.kind != "Option"}
            return isinstance(value, dict) and required <= value.keys() <= {param.name for param in self.data}
        return self.entry.data_format == "single" or len(value or ()) == len(self.data)

    def read(self, interface: Interface, event: DecodedEvent) -> Enriched:
        """Returns the event's name, and each declared parameter with its type and its value in this event."""
        params, data, data_format = {}, event.value, self.entry.data_format
        for param, type_name, place, has_parts in self.places:
            if param.is_topic:
                value = event.topics[place]
            elif data_format == "single":
                value = data
            elif data_format == "map":
                value = data.get(param.name) if isinstance(data, dict) else None
            else:
                value = data[place] if isinstance(data, list) and place < len(data) else None
            params[param.name] = {
                "type": type_name,
                "value": name_parts(interface, param.type, value) if has_parts else value,
            }
        return {"event": self.entry.name, "params": params}


_PLAIN = TAGS.keys() - {"Vec", "Map", "Tuple", "Error"}


@lru_cache(maxsize=4096)
def _candidates(
    interface: Interface, leading: tuple[str | None, ...], topic_tags: tuple[int, ...], value_tag: int
) -> list[_Candidate]:
    """Returns the declarations that best fit an event's shape, in declaration order.

    `leading` is the event's first two topics, where they are text. The longest matching prefix of topics wins, and
    then matching parameter types.
    """
    ranked = []
    for candidate in map(_Candidate, interface.events):
        prefix, data_format = candidate.entry.prefix_topics, candidate.entry.data_format
        if leading[: len(prefix)] != prefix or len(topic_tags) != len(prefix) + len(candidate.topics):
            continue
        typed = list(zip(candidate.topics, topic_tags[len(prefix) :], strict=True))
        if data_format == "single":
            fits = value_tag == tags.VOID
            if candidate.data:
                typed.append((candidate.data[0], value_tag))
                fits |= any(_shape(tag) == _shape(value_tag) for tag in tags_of(interface, candidate.data[0].type))
        else:
            fits = value_tag == _CONTAINERS[data_format] or (value_tag == tags.VOID and not candidate.data)
        if fits:
            ranked.append(((len(prefix), all(tag in tags_of(interface, p.type) for p, tag in typed)), candidate))
    best = max((rank for rank, _ in ranked), default=None)
    return [candidate for rank, candidate in ranked if rank == best]


def _shape(tag: int) -> int | None:
    """Returns the tag of a Vec or Map, and None for every scalar, so that all scalars count as one shape."""
    return tag if tag in _CONTAINERS.values() else None


def _built_in(name: str, addresses: str, data_format: Any = "single", **data: str) -> Event:
    """Declares an asset contract's event. `addresses` names its address topics, and `data` its data and their types."""
    topics = [Field(address, Type("Address"), is_topic=True) for address in addresses.split()]
    return Event(name, "", (name,), data_format, (*topics, *(Field(key, Type(kind)) for key, kind in data.items())))


# These leave out the last topic, which names the asset. Before protocol 23, some of them named the admin first.
_ASSET = Interface(
    events=(
        _built_in("transfer", "from to", amount="i128"),
        _built_in("transfer", "from to", "map", amount="i128", to_muxed_id="Val"),
        _built_in("mint", "to", amount="i128"),
        _built_in("mint", "to", "map", amount="i128", to_muxed_id="Val"),
        _built_in("mint", "admin to", amount="i128"),
        _built_in("burn", "from", amount="i128"),
        _built_in("clawback", "from", amount="i128"),
        _built_in("clawback", "admin from", amount="i128"),
        _built_in("approve", "from spender", "vec", amount="i128", expiration_ledger="u32"),
        _built_in("set_admin", "admin", new_admin="Address"),
        _built_in("set_authorized", "id", authorize="bool"),
        _built_in("set_authorized", "admin id", authorize="bool"),
    )
)
_FEES = Interface(events=(_built_in("fee", "from", amount="i128"),))
