"""Turns the name that a visitor typed into a filter on a contract's events.

A page shows an event under the name that the contract's interface declares, such as `Transfer`, and otherwise under its
first topic, such as `transfer`. Some contracts put their own name in the first topic, and the event's in the second.
"""

from lumen_api.http.parameters import Paging
from lumen_api.http.replies import Row
from lumen_api.queries import tables
from lumen_api.reader import Reader
from lumen_etl.store.schema.tables import EVENTS


def name_filters(reader: Reader, contract: str, text: str) -> list[Row]:
    """Returns the filter for the first meaning of `text` that has events, or for every meaning if none has any yet."""
    if not (name := text.strip()):
        return [{}]
    spellings = list(dict.fromkeys([name, name.lower(), name.capitalize()]))
    meanings = [*_declared(reader, contract, name), {"event_name": spellings}, {"topic1": spellings}]
    for meaning in meanings:
        if tables.rows(reader, EVENTS.name, contract, Paging.model_validate({"limit": 1, **meaning})).rows:
            return [meaning]
    return meanings


def _declared(reader: Reader, contract: str, name: str) -> list[Row]:
    """Returns a filter for the events that the contract's interfaces declare under this name, if there are any."""
    specs = (reader.spec(period.executable) for period in reader.timeline(contract))
    entries = [entry for spec in specs if spec and spec.interface for entry in spec.interface.events]
    if not (prefixes := {entry.prefix_topics for entry in entries if entry.name == name}):
        return []
    # The declared name is not stored, so the first topic narrows the search wherever the declaration fixes one.
    first_topics = {"event_name": sorted({prefix[0] for prefix in prefixes})} if all(prefixes) else {}
    return [{"param": {"event": name}, **first_topics}]
