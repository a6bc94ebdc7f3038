"""What a subscription asks for."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, HttpUrl, TypeAdapter, model_validator

from lumen_api.feed.filters import FeedQuery, Tables, fed_table
from lumen_api.filters import Filter, listed
from lumen_api.http.errors import BadRequestError
from lumen_api.http.parameters import Parameters
from lumen_etl.store.read.paging import is_storable
from lumen_etl.store.schema.tables import EVENTS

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
_Scalar = _Text | bool | int | Annotated[float, Field(allow_inf_nan=False)]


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
    """For events, values by `topicN` or parameter name. For a table, any of its filters."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.kind == "table") != (self.table is not None):
            raise ValueError("table goes with the kind `table`, which needs it")
        if self.kind != "event" and (self.event_name is not None or self.event_names):
            raise ValueError(f"event_name does not go with the kind `{self.kind}`")
        if self.kind == "upgrade" and self.filter:
            raise ValueError("filter does not go with the kind `upgrade`")
        return self

    def query(self, declared: Tables) -> FeedQuery:
        """Of terms that have been accepted."""
        return FeedQuery([self._filter(declared, is_stored=True)])

    def check(self, declared: Tables, old: "Terms | None" = None) -> None:
        """Refuses what can never match. What the `old` terms had already is left alone, so that they stay editable."""
        new = self
        if old:
            kept = old.filter or {}
            changed = {key: value for key, value in (self.filter or {}).items() if kept.get(key) != value}
            new = self.model_copy(update={"filter": changed})
        if self.kind == "table" and (twice := (new.filter or {}).keys() & self._named().keys()):
            raise BadRequestError(f"{min(twice)} is given twice, since `filter` has it too")
        new._filter(declared, is_stored=False)

    def _named(self) -> dict[str, list[str]]:
        named = {
            "contract_id": [*([] if self.contract_id is None else [self.contract_id]), *(self.contract_ids or [])],
            "event_name": [*([] if self.event_name is None else [self.event_name]), *(self.event_names or [])],
        }
        return {key: values for key, values in named.items() if values}

    def _filter(self, declared: Tables, *, is_stored: bool) -> Filter:
        where: dict[str, Any] = dict(self.filter or {})
        params = {key: where.pop(key) for key in list(where) if self.kind == "event" and not _is_topic(key)}
        if self.kind == "upgrade":
            where |= {"event_type": "system", "event_name": "executable_update"}
        own = Filter(fed_table(declared, self.table or EVENTS.name), where | self._named(), is_stored=is_stored)
        for name, wanted in params.items():
            choices = wanted if is_stored and isinstance(wanted, list) else listed(name, wanted)
            # A wide integer is a string in `enriched`.
            spellings = (*choices, *(str(value) for value in choices if type(value) is int))
            own.require_any_param([{name: value} for value in spellings])
        return own


def _is_topic(key: str) -> bool:
    return key.startswith("topic") and key[5:].isdecimal()
