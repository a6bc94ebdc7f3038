"""Derives the OpenAPI shapes of the feed from its wire format. APIFlask can describe only Pydantic models."""

from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Union, get_args, get_origin

import msgspec
from pydantic import BaseModel, Field, create_model

from lumen_etl.formats import feed
from lumen_etl.store.coverage.status import LedgerState
from lumen_etl.store.schema.kinds import ColumnKind

_models: dict[type, type[BaseModel]] = {}


def _derive_model(name: str, struct: type[msgspec.Struct], order: tuple[str, ...] = (), **types: Any) -> Any:
    """Returns a model with the struct's fields, all required. `types` gives some of them narrower types."""
    declared = {field.name: _translate(field.type) for field in msgspec.structs.fields(struct)} | types
    _models[struct] = create_model(name, **{field: declared[field] for field in order or declared})
    return _models[struct]


def _translate(annotation: Any) -> Any:
    """Returns the annotation with each struct replaced by its model, and msgspec's description by Pydantic's."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return Annotated[_translate(arguments[0]), Field(description=arguments[1].description)]
    if origin is None:
        return _models.get(annotation, annotation)
    return (Union if origin is UnionType else origin)[tuple(map(_translate, arguments))]


if TYPE_CHECKING:  # Other shapes use it in annotations.
    LedgerRange = BaseModel
else:
    LedgerRange = _derive_model("LedgerRange", feed.LedgerRange)
FeedRewind = _derive_model("FeedRewind", feed.Rewind)
# The wire format has plain strings for these two, so that a client can read a newer server's values.
FeedPage = _derive_model(
    "FeedPage", feed.Page, feed.PAGE_FIELDS, hole_reason=LedgerState | None, types=dict[str, dict[str, ColumnKind]]
)
