"""Converts the columns that a plugin's function returns to the types that it declared."""

import polars as pl

from lumen_etl.errors import PluginError
from lumen_etl.store.postgres.wire import polars_type
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import ColumnKind, PolarsFamily


def cast_to_column(series: pl.Series, column: Column) -> pl.Series:
    """Returns the series at the column's type. Raises if that cast could lose information."""
    dtype, target = series.dtype, polars_type(column.kind)
    if dtype == target:
        return series
    if column.kind == ColumnKind.AMOUNT:
        if dtype.is_integer():
            return series
        target = pl.String()  # An amount of any size fits in text.
        if dtype == pl.String and not (whole := series.str.contains(r"^-?[0-9]{1,200}$")).all():
            raise PluginError(
                f"the amount column {column.name} holds {series.filter(~whole)[0][:100]!r}, not an integer"
            )
    is_in_family: dict[PolarsFamily | None, bool] = {
        "integers": dtype.is_integer(),
        "numbers": dtype.is_numeric(),
        "datetimes": isinstance(dtype, pl.Datetime),
        "categories": isinstance(dtype, pl.Enum | pl.Categorical),
    }
    if dtype not in (target, pl.Null) and not is_in_family.get(column.traits.cast_from):
        raise PluginError(f"the {column.kind} column {column.name} cannot take {dtype}")
    return series.cast(target)
