"""Reads pages of latest tables, which have the newest row for each key and can be sorted in several ways."""

from lumen_api.http.errors import BadRequestError
from lumen_api.http.parameters import MAX_OFFSET, Paging
from lumen_api.http.replies import ListCoverage, Listing
from lumen_api.queries.layouts import Layout
from lumen_api.reader import Reader
from lumen_etl.plugin.api.page_cursors import KeyCursor, format_cursor
from lumen_etl.store.read.key_paging import BY_KEY, BY_LEDGER, KeyPager, SortOrder, sortable_columns
from lumen_etl.store.read.paging import RowPosition
from lumen_etl.store.read.selection import Selection


def page(reader: Reader, selection: Selection, paging: Paging, layout: Layout, coverage: ListCoverage) -> Listing:
    """Returns a page of the selected rows. The caller reads `coverage` first, and it is passed on unchanged."""
    order, after, offset = _sort_order(selection, paging), paging.after, paging.offset
    if isinstance(after, RowPosition):  # This cursor names a change, so the list goes on from there by ledger.
        beyond = ("<" if order.is_descending else ">") + "=" * bool(after.served)
        selection.require(f"(ledger, position) {beyond} (%s, %s)", after.ledger, after.position)
        selection.narrow(*(None, after.ledger) if order.is_descending else (after.ledger, None))
        offset, after = min(after.served, MAX_OFFSET), None
    found = KeyPager(reader.connection, selection, order).page(
        layout.sql, limit=paging.limit, offset=offset, after=(after and after.values) or None
    )
    first_page = after.first_page if after else None
    return Listing(
        layout.rows(found.rows),
        format_cursor(KeyCursor(order, tuple(found.resume_after), first_page)) if found.resume_after else None,
        coverage,
        cursors=lambda: [format_cursor(KeyCursor(order, row[-1], first_page)) for row in found.rows],
    )


def _sort_order(selection: Selection, paging: Paging) -> SortOrder:
    """Returns the order that the request asks for. A cursor continues the order of the page that it came from."""
    spec, after = selection.spec, paging.after
    is_descending = None if paging.order is None else paging.order == "desc"
    if isinstance(after, KeyCursor):
        order = after.order
    else:
        sort = BY_LEDGER if after else paging.sort or BY_KEY
        order = SortOrder(sort, sort != BY_KEY if is_descending is None else is_descending)
    if paging.sort not in (None, order.sort) or is_descending not in (None, order.is_descending):
        raise BadRequestError("after: it is the cursor of another sort or order")
    if order.sort not in (known := [BY_KEY, BY_LEDGER, *sortable_columns(spec, of_one_contract=True)]):
        raise BadRequestError(f"sort: {spec.name} can be sorted by {', '.join(known)}")
    if order.sort not in (BY_KEY, BY_LEDGER, *sortable_columns(spec, of_one_contract=bool(selection.contract))):
        raise BadRequestError(f"sort: to sort by {order.sort}, name one contract")
    return order
