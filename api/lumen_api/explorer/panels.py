"""Compiles, loads and renders *panels*, which are the tabs and sections that plugins add to the explorer's pages."""

from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple, TypeVar, cast

from flask import current_app, get_template_attribute, render_template
from jinja2 import Environment, Template, TemplateSyntaxError
from markupsafe import Markup
from psycopg_pool import PoolTimeout

from lumen_api.backend import backend
from lumen_api.extensions import Extensions, by_name
from lumen_api.http.errors import ApiError, to_api_error
from lumen_api.queries.plugin_reader import run_handler
from lumen_etl.errors import PluginError
from lumen_etl.plugin import api
from lumen_etl.plugin.api import Figure, PanelRequest, Row
from lumen_etl.plugin.api.panels import Panel, Tab

P = TypeVar("P", bound=Panel)

OVERVIEW = "overview"
_PRELUDE = '{% import "parts.html" as parts %}'
_SECTION_KINDS = api.ContractSection, api.AccountSection, api.TransactionSection, api.HomeSection, api.SearchSection


class Content(NamedTuple):
    """What one or more panels show: their HTML, and their figures for the top of the page."""

    html: Markup
    figures: list[Figure]

    def followed_by(self, other: "Content") -> "Content":
        return Content(self.html + other.html, self.figures + other.figures)

    @classmethod
    def of_error(cls, cause: Exception) -> "Content":
        """Returns a card that reports why a panel is not shown."""
        return cls(get_template_attribute("parts.html", "problem")(_report(cause)), [])

    @classmethod
    def render(cls, template: Template | str, variables: Row, address: str, tokens: dict[str, Row]) -> "Content":
        """Renders a panel from the variables that it loaded, and the tokens that the whole page knows."""
        shared = {"address": address, "tokens": tokens | variables.get("tokens", {})}
        return cls(Markup(render_template(template, **variables | shared)), list(variables.get("figures", ())))


class Panels:
    """The plugins' panels, with their compiled templates."""

    def __init__(self, extensions: Extensions, jinja: Environment, core_tabs: Collection[str]) -> None:
        """Raises PluginError if a template does not compile, or if a name is taken, perhaps by one of `core_tabs`."""
        taken: dict[type[Panel], list[str]] = {api.ContractTab: [OVERVIEW, *core_tabs], api.AccountTab: [OVERVIEW]}
        self._by_kind: dict[type[Panel], list[Panel]] = {}
        self._templates: dict[str, Template] = {}
        for kind in (*taken, *_SECTION_KINDS):
            what = "explorer tab" if issubclass(kind, Tab) else "explorer section"
            named = by_name(what, extensions.with_plugins(kind), attrgetter("name"), taken.get(kind, ()))
            self._by_kind[kind] = sorted(named.values(), key=attrgetter("order"))
            for panel in (panel for panel in named.values() if panel.template not in self._templates):
                try:
                    self._templates[panel.template] = jinja.from_string(_PRELUDE + panel.template)
                except TemplateSyntaxError as error:
                    problem = f"the template of the {what} {panel.name}, line {error.lineno}: {error}"
                    raise PluginError(problem) from error

    def of_kind(self, kind: type[P]) -> list[P]:
        """Returns the panels of one class, in the order in which they are shown."""
        return cast(list[P], self._by_kind[kind])

    def applicable(self, kind: type[P], address: str) -> list[P]:
        """Returns the panels of one class that the page of this address should have."""
        return [panel for panel in self.of_kind(kind) if _applies(panel, address)]

    def show(self, panel: Panel, request: PanelRequest, tokens: dict[str, Row]) -> Content:
        """Loads and renders a panel. If that fails the result reports it, so that the rest of the page is shown."""
        try:
            variables = run_handler(backend().db, panel.load, request)
            return Content.render(self._templates[panel.template], variables, request.address, tokens)
        except Exception as error:
            return Content.of_error(error)

    def show_all(self, kind: type[Panel], request: PanelRequest, tokens: dict[str, Row]) -> Content:
        """Loads and renders each section of one class that applies to the page."""
        content = Content(Markup(), [])
        for section in self.applicable(kind, request.address):
            content = content.followed_by(self.show(section, request, tokens))
        return content


def _report(cause: Exception) -> ApiError:
    """Returns the error to show in a panel's place, and logs it if it is unexpected.

    If no connection is free, it raises instead. Each of the page's other panels would wait for one in turn.
    """
    if isinstance(cause, PoolTimeout):
        raise cause
    return to_api_error(cause)


def _applies(panel: Panel, address: str) -> bool:
    """Returns whether a page should have the panel. One whose test fails is logged and shown."""
    try:
        return run_handler(backend().db, panel.applies, address)
    except Exception as error:
        _report(error)
        return True


def panels() -> Panels:
    """Returns the panels of the Flask application that is handling the current request."""
    return cast(Panels, current_app.extensions["lumen_panels"])
