"""Reads pages of plugins' views. A view is a SQL query over other tables, which PostgreSQL runs for each page."""

from psycopg import DataError

from lumen_api.filters import Filter
from lumen_api.http.errors import UnavailableError
from lumen_api.http.parameters import Paging
from lumen_api.http.replies import Listing
from lumen_api.queries import latest
from lumen_api.queries.completeness import view_coverage
from lumen_api.queries.layouts import layout_of
from lumen_api.queries.lookups import ALLOW_EVERY_PLAN
from lumen_api.reader import Reader
from lumen_etl.store.read.selection import Selection


def page(reader: Reader, row_filter: Filter, selection: Selection, paging: Paging) -> Listing:
    """Returns a page of the selected rows, by key."""
    coverage = view_coverage(reader, row_filter, selection.span)
    layout = layout_of(reader, selection.spec)
    try:
        with reader.connection.transaction():
            reader.connection.execute(ALLOW_EVERY_PLAN)
            return latest.page(reader, selection, paging, layout, coverage)
    except DataError as error:  # The query can fail on some rows, as by dividing by zero.
        raise UnavailableError(f"the view {selection.spec.name} failed: {error.diag.message_primary}") from error
