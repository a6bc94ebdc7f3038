"""Holds the rows of a page that came as columns, and parses only the columns that are used."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec

from lumen_etl.client.errors import ClientError
from lumen_etl.client.pages import PARSERS
from lumen_etl.client.transport import decoded
from lumen_etl.formats.feed import Row, Types


class ParsedColumns(Mapping[str, list[Any]]):
    """A page's columns by name. Each is parsed when it is first read, into the values that rows have."""

    def __init__(self, sent: Mapping[str, msgspec.Raw], types: Types) -> None:
        self._sent, self._parsed = sent, dict[str, list[Any]]()
        self._kinds = {name: kind for kinds in types.values() for name, kind in kinds.items()}
        self.row_count = len(decoded(sent["ledger"], list[int])) if "ledger" in sent else 0

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._parsed:
            values = decoded(self._sent[name], list[Any])
            if len(values) != self.row_count:
                raise ClientError(f"the page's column {name} has {len(values)} values for {self.row_count} rows")
            if name in self._kinds:
                parse = PARSERS[self._kinds[name]]
                values = [None if value is None else parse(value) for value in values]
            self._parsed[name] = values
        return self._parsed[name]

    def __contains__(self, name: object) -> bool:
        return name in self._sent

    def __iter__(self) -> Iterator[str]:
        return iter(self._sent)

    def __len__(self) -> int:
        return len(self._sent)


class ColumnRows(Sequence[Row]):
    """Consecutive rows of some columns. They become dicts only if they are read as rows."""

    def __init__(self, columns: Mapping[str, list[Any]], start: int, stop: int) -> None:
        self._columns, self._start, self._stop = columns, start, stop

    def has_column(self, name: str) -> bool:
        return name in self._columns

    def column(self, name: str) -> list[Any]:
        return self._columns[name][self._start : self._stop]

    @cached_property
    def _rows(self) -> list[Row]:
        names = tuple(self._columns)
        return list(map(dict, map(zip, repeat(names), zip(*map(self.column, names), strict=True))))

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __len__(self) -> int:
        return self._stop - self._start
