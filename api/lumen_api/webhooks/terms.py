"""Defines a subscription's *terms*: the URL to send to, and which events, upgrades, rows or warnings it gets."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, HttpUrl, TypeAdapter, model_validator

from lumen_api.feed.filters import FeedQuery, Tables, feed_table
from lumen_api.filters import Filter, listed
from lumen_api.http.errors import BadRequestError
from lumen_api.http.parameters import Parameters
from lumen_etl.store.read.paging import is_storable
from lumen_etl.store.schema.tables import EVENTS

_MAX_FILTER_KEYS = 16
_MAX_LEDGERS_AHEAD = 10_000_000
_URL = TypeAdapter(HttpUrl)


def _checked_text(text: str) -> str:
    if not is_storable(text):
        raise ValueError("holds a NUL or is not valid text")
    return text


def _checked_url(text: str) -> str:
    _URL.validate_python(text)
    urlsplit(text)  # This is stricter than Pydantic about brackets.
    return text.strip()


_Text = Annotated[str, Field(max_length=2000), AfterValidator(_checked_text)]
_Texts = Annotated[list[_Text], Field(min_length=1, max_length=25)]
_Scalar = _Text | bool | int | Annotated[float, Field(allow_inf_nan=False)]


class Terms(Parameters):
    model_config = ConfigDict(extra="forbid")  # Ignoring a misspelt filter would match every row.

    url: Annotated[_Text, AfterValidator(_checked_url)]
    kind: Literal["event", "upgrade", "table", "expiry"] = "event"
    contract_id: _Text | None = None
    contract_ids: _Texts | None = None
    event_name: _Text | None = None
    event_names: _Texts | None = None
    table: _Text | None = None
    """For the kind `table`."""
    filter: Annotated[dict[_Text, _Scalar | list[_Scalar]], Field(max_length=_MAX_FILTER_KEYS)] | None = None
    """For events, values by `topicN` or parameter name. For a table, any of its filters."""
    ledgers_ahead: Annotated[int, Field(ge=1, le=_MAX_LEDGERS_AHEAD, strict=True)] | None = None
    """For the kind `expiry`: how many ledgers before an entry's last one to warn."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.kind == "table") != (self.table is not None):
            raise ValueError("table goes with the kind `table`, which needs it")
        if (self.kind == "expiry") != (self.ledgers_ahead is not None):
            raise ValueError("ledgers_ahead goes with the kind `expiry`, which needs it")
        if self.kind != "event" and (self.event_name is not None or self.event_names):
            raise ValueError(f"event_name does not go with the kind `{self.kind}`")
        if self.kind == "upgrade" and self.filter:
            raise ValueError("filter does not go with the kind `upgrade`")
        return self

    @property
    def contracts(self) -> list[str]:
        """The contracts in `contract_id` and `contract_ids`. None at all means every contract."""
        return self._contracts_and_names().get("contract_id", [])

    def query(self, declared: Tables) -> FeedQuery:
        """Returns the feed query for these terms, which must have passed `check` when they were stored."""
        return FeedQuery([self._build_filter(declared, is_stored=True)])

    def check(self, declared: Tables, old: "Terms | None" = None) -> None:
        """Raises an `ApiError` if the terms can never match a row.

        Filters that the `old` terms had already are not checked again, so that such a subscription can still be edited.
        """
        new = self
        if old:
            old_filter = old.filter or {}
            changed = {key: value for key, value in (self.filter or {}).items() if old_filter.get(key) != value}
            new = self.model_copy(update={"filter": changed})
        if self.kind == "table" and (repeated := (new.filter or {}).keys() & self._contracts_and_names().keys()):
            raise BadRequestError(f"{min(repeated)} is given twice, since `filter` has it too")
        new._build_filter(declared, is_stored=False)

    def _contracts_and_names(self) -> dict[str, list[str]]:
        """Returns the filters on `contract_id` and `event_name`, merging each singular field with its plural."""
        named = {
            "contract_id": [*([] if self.contract_id is None else [self.contract_id]), *(self.contract_ids or [])],
            "event_name": [*([] if self.event_name is None else [self.event_name]), *(self.event_names or [])],
        }
        return {key: values for key, values in named.items() if values}

    def _build_filter(self, declared: Tables, *, is_stored: bool) -> Filter:
        """Returns the terms as one filter. With `is_stored`, a value that can never match is kept and not refused."""
        where: dict[str, Any] = dict(self.filter or {})
        params = {key: where.pop(key) for key in list(where) if self.kind == "event" and not _is_topic(key)}
        if self.kind == "upgrade":
            where |= {"event_type": "system", "event_name": "executable_update"}
        result = Filter(
            feed_table(declared, self.table or EVENTS.name), where | self._contracts_and_names(), is_stored=is_stored
        )
        for name, wanted in params.items():
            choices = wanted if is_stored and isinstance(wanted, list) else listed(name, wanted)
            # `enriched` has a wide integer as a string, so an integer matches in both forms.
            forms = (*choices, *(str(value) for value in choices if type(value) is int))
            result.require_any_param([{name: value} for value in forms])
        return result


def _is_topic(key: str) -> bool:
    return key.startswith("topic") and key[5:].isdecimal()
