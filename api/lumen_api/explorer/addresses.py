"""Serves the pages of contracts and accounts. Each has an overview, which is made of sections, and further tabs."""

from collections.abc import Sequence

from flask import abort, g, request

from lumen_api.backend import backend
from lumen_api.explorer import tabs
from lumen_api.explorer.blueprint import render_page, routes
from lumen_api.explorer.panels import OVERVIEW, Content, panels
from lumen_api.queries import events
from lumen_api.queries.lookups import describe_tokens
from lumen_etl.plugin.api import AccountSection, AccountTab, ContractSection, ContractTab, FormField, PanelRequest, Row
from lumen_etl.plugin.api.panels import Tab


@routes.route("/explorer/contracts/<contract_id>", methods=["GET"])
@routes.route("/explorer/contracts/<contract_id>/<tab>", methods=["GET", "POST"])
def contract(contract_id: str, tab: str = OVERVIEW) -> str:
    """Renders one tab of a contract's page. The tab is one of the API's own, or one that a plugin added."""
    tokens = backend().db.read(describe_tokens, [contract_id])
    panel_request = PanelRequest(contract_id, request.args)
    fields: Sequence[FormField] = ()
    if tab == OVERVIEW:
        content = panels().show_all(ContractSection, panel_request, tokens)
        content = content.followed_by(_show_core_tab(tabs.CORE_OVERVIEW, panel_request, tokens))
    elif core_tab := tabs.CORE_TABS.get(tab):
        fields = _note_filters(core_tab.fields)
        content = _show_core_tab(core_tab, panel_request, tokens)
    else:
        plugin_tab = _find_tab(ContractTab, tab)
        fields = _note_filters(plugin_tab.fields)
        content = panels().show(plugin_tab, panel_request, tokens)
    core = {name: one.label for name, one in tabs.CORE_TABS.items()}
    leading = {name: core[name] for name in tabs.LEADING_TABS}
    return render_page(
        "contract",
        address=contract_id,
        tab=tab,
        tabs={OVERVIEW: "Overview"} | leading | _labels(ContractTab, contract_id, tab) | core,
        totals=backend().db.read(events.contract_totals, contract_id),
        tokens=tokens,
        fields=fields,
        content=content,
    )


@routes.get("/explorer/accounts/<address>")
@routes.get("/explorer/accounts/<address>/<tab>")
def account(address: str, tab: str = OVERVIEW) -> str:
    """Renders one tab of an address's page, all of whose content comes from plugins."""
    panel_request = PanelRequest(address, request.args)
    fields: Sequence[FormField] = ()
    if tab == OVERVIEW:
        content = panels().show_all(AccountSection, panel_request, {})
    else:
        plugin_tab = _find_tab(AccountTab, tab)
        fields = _note_filters(plugin_tab.fields)
        content = panels().show(plugin_tab, panel_request, {})
    labels = {OVERVIEW: "Overview"} | _labels(AccountTab, address, tab)
    return render_page("account", address=address, tab=tab, tabs=labels, fields=fields, content=content)


def _find_tab(kind: type[Tab], name: str) -> Tab:
    return next((tab for tab in panels().of_kind(kind) if tab.name == name), None) or abort(404)


def _labels(kind: type[Tab], address: str, current: str) -> dict[str, str]:
    """Returns the labels of the plugins' tabs that apply to the address, and of the current tab, by name."""
    shown = {current, *(tab.name for tab in panels().applicable(kind, address))}
    return {tab.name: tab.label or tab.name.title() for tab in panels().of_kind(kind) if tab.name in shown}


def _note_filters(fields: Sequence[FormField]) -> Sequence[FormField]:
    """Returns `fields`, and tells the templates which are filled in, so that an empty list can offer to clear them."""
    g.filters = [field.name for field in fields if request.args.get(field.name, "").strip()]
    return fields


def _show_core_tab(tab: tabs.CoreTab, panel_request: PanelRequest, tokens: dict[str, Row]) -> Content:
    try:
        return Content.render(tab.template, tab.load(backend(), panel_request), panel_request.address, tokens)
    except Exception as error:
        return Content.of_error(error)
