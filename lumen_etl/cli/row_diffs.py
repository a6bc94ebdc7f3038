"""Formats the rows that a rebuild would add, change and remove, for `plugins preview` and `dev`."""

import json
from collections.abc import Iterator

from lumen_etl.chain.ranges import Ranges
from lumen_etl.cli.terminal import printable
from lumen_etl.pipeline.transform.detached import Row
from lumen_etl.pipeline.transform.preview import Preview


def format_preview(table: str, found: Preview) -> Iterator[str]:
    """Yields a line with the counts of rows, and then one for each example."""
    counts = ", ".join(f"{found.counts[kind]:,} {kind}" for kind in ("added", "changed", "removed", "unchanged"))
    yield f"{table}: {counts}, in ledgers {found.ledgers}"
    for kind, sign in (("added", "+"), ("changed", "~"), ("removed", "-")):
        for place, old, new in found.examples[kind]:
            if kind == "changed":
                names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
                detail = ", ".join(
                    f"{name}: {_format_value(old.get(name))} -> {_format_value(new.get(name))}" for name in names
                )
            else:
                detail = ", ".join(f"{name}: {_format_value(value)}" for name, value in (new or old).items())
            yield f"  {sign} {place}  {detail}"


def format_totals(rollup: str, ledgers: Ranges, totals: list[Row], examples: int) -> Iterator[str]:
    """Yields a line with the number of a rollup's rows for some ledgers, and then one for each of the first few."""
    yield f"{rollup}: {len(totals):,} rows, counting only ledgers {ledgers}"
    for row in totals[:examples]:
        yield "  " + ", ".join(f"{name}: {_format_value(value)}" for name, value in row.items())


def _format_value(value: object) -> str:
    return printable(json.dumps(value, ensure_ascii=False, default=str)[:200])
