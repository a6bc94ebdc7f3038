"""What a subscription asks for."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, HttpUrl, TypeAdapter, model_validator

from lumen_api.feed.filters import Query, Tables
from lumen_api.parameters import Parameters
from lumen_etl.store.paging import is_storable
from lumen_etl.store.tables import EVENTS

_MAX_FILTER_KEYS = 16
_URL = TypeAdapter(HttpUrl)


def _storable(text: str) -> str:
    if not is_storable(text):
        raise ValueError("holds a NUL or is not valid text")
    return text


def _http_url(text: str) -> str:
    _URL.validate_python(text)
    urlsplit(text)  # It is stricter about brackets.
    return text.strip()


_Text = Annotated[str, Field(max_length=2000), AfterValidator(_storable)]
_Texts = Annotated[list[_Text], Field(min_length=1, max_length=25)]
_Scalar = _Text | bool | int


class Terms(Parameters):
    model_config = ConfigDict(extra="forbid")  # A misspelt filter would match everything.

    url: Annotated[_Text, AfterValidator(_http_url)]
    kind: Literal["event", "upgrade", "table"] = "event"
    contract_id: _Text | None = None
    contract_ids: _Texts | None = None
    event_name: _Text | None = None
    event_names: _Texts | None = None
    table: _Text | None = None
    """For the kind `table`."""
    filter: Annotated[dict[_Text, _Scalar | list[_Scalar]], Field(max_length=_MAX_FILTER_KEYS)] | None = None
    """For events, values by `topicN` or parameter name. For a table, by column."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.kind == "table") != (self.table is not None):
            raise ValueError("table goes with the kind `table`, which needs it")
        if self.kind != "event" and (self.event_name is not None or self.event_names):
            raise ValueError(f"event_name does not go with the kind `{self.kind}`")
        if self.kind == "upgrade" and self.filter:
            raise ValueError("filter does not go with the kind `upgrade`")
        return self

    def query(self, declared: Tables) -> Query:
        where: dict[str, Any] = dict(self.filter or {})
        named: dict[str, Any] = {
            key: where.pop(key) for key in list(where) if self.kind == "event" and not _is_topic(key)
        }
        if self.kind == "upgrade":
            where |= {"event_type": "system", "event_name": "executable_update"}
        for key, one, several in (
            ("contract_id", self.contract_id, self.contract_ids),
            ("event_name", self.event_name, self.event_names),
        ):
            if values := [*([] if one is None else [one]), *(several or [])]:
                where[key] = values
        query = Query.of(declared, [self.table or EVENTS.name], where)
        for name, wanted in named.items():
            choices = wanted if isinstance(wanted, list) else [wanted]
            # A wide integer is a string in `enriched`.
            spellings = (*choices, *(str(value) for value in choices if type(value) is int))
            query.filters[0].require_any_param([{name: value} for value in spellings])
        return query


def _is_topic(key: str) -> bool:
    return key.startswith("topic") and key[5:].isdecimal()
