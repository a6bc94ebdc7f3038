"""Shows a contract's storage as of any ledger, and when its entries expire."""

from lumen_etl.plugin.api import (
    ApiExtension,
    AsOfPaging,
    ContractSection,
    ContractTab,
    Figure,
    FormField,
    Listing,
    NotFoundError,
    NotIndexedError,
    PanelRequest,
    Row,
    TableReader,
    format_duration,
    plain,
)
from lumen_plugins.serving import read_template, storage
from lumen_plugins.serving.lifetimes import LifetimePaging, list_lifetimes

_LEDGER_SECS = 5
_WARNING_LEDGERS = 7 * 86_400 // _LEDGER_SECS
_LIFETIME_FIELDS = (
    FormField("status", "Status", ["live", "expired"]),
    FormField("durability", "Durability", ["persistent", "temporary"]),
)


def _load_state(reader: TableReader, request: PanelRequest) -> Row:
    """Returns the instance as `state` and a page of entries as `listing`.

    Either can be unknown while the other is known. It is then missing, and `no_state` or `no_entries` has the error.
    """
    variables: Row = {}
    try:
        versions = storage.instance_versions(
            reader, request.address, request.parameters(storage.StateFilters, "ledger", limit=1)
        )
        variables["state"] = plain(versions.rows[0]) | versions.extra
    except (NotFoundError, NotIndexedError) as error:
        variables["no_state"] = error
    try:
        paging = request.parameters(AsOfPaging, "ledger")
        paging.sort = None if paging.ledger or paging.after else "ledger"
        listing = storage.entries(reader, request.address, paging)
        variables |= {"rows": plain(listing.rows), "listing": listing}
    except (NotFoundError, NotIndexedError) as error:
        variables["no_entries"] = error
    return variables


def _duration(ledgers: int) -> str:
    """Returns roughly how long that many ledgers take, such as `12 days`."""
    return format_duration(ledgers * _LEDGER_SECS)


def _load_lifetimes(reader: TableReader, request: PanelRequest) -> Row:
    paging = request.parameters(LifetimePaging, "durability")
    paging.expired = {"live": False, "expired": True}.get(request.query.get("status", ""))
    listing = list_lifetimes(reader, paging, request.address)
    return {"listing": listing, "rows": plain(listing.rows), "duration": _duration}


def _load_nearest_expiry(reader: TableReader, request: PanelRequest) -> Row:
    return {
        "figures": [_nearest_expiry(list_lifetimes(reader, LifetimePaging(limit=1, expired=False), request.address))]
    }


def _nearest_expiry(live: Listing) -> Figure:
    """Returns the figure for the live entry that expires first, unless the instance or the code has expired."""
    label = "Nearest expiry"
    for name in ("instance", "code"):
        if (vital := live.extra[name]) and vital["status"] in ("expired", "archived"):
            return Figure(label, vital["status"].title(), f"Its {name} must be restored", "bad")
    if not live.rows:
        is_known = live.coverage.is_complete
        return Figure(label, "None" if is_known else None, "No entry is live" if is_known else "No lifetime is indexed")
    row = live.rows[0]
    what = f"A {row['durability']} entry" if row["entry_type"] == "data" else f"Its {row['entry_type']}"
    note = f"{what}, after ledger {row['live_until_ledger']}" + (
        "" if live.coverage.is_complete else ", of those indexed"
    )
    is_urgent = row["durability"] == "persistent" and row["ledgers_left"] < _WARNING_LEDGERS
    return Figure(label, _duration(row["ledgers_left"]), note, "warn" if is_urgent else "")


PANELS: list[ApiExtension] = [
    ContractSection("expiry", _load_nearest_expiry, "", order=60),
    ContractTab(
        "state", _load_state, read_template("state.html"), order=50, fields=[FormField("ledger", "As of ledger")]
    ),
    ContractTab("expiry", _load_lifetimes, read_template("lifetimes.html"), order=60, fields=_LIFETIME_FIELDS),
]
