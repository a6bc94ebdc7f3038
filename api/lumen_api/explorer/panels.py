"""Loads and renders the panels that plugins add to the explorer: contracts' tabs, and sections of addresses' pages."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Self

from flask import render_template
from jinja2 import Environment, Template, TemplateSyntaxError
from markupsafe import Markup

from lumen_api.extensions import Extensions, by_name
from lumen_etl.errors import PluginError
from lumen_etl.plugin.api import AccountSection, ContractTab, Row
from lumen_etl.plugin.api.extensions import Panel

_PRELUDE = '{% import "parts.html" as parts %}'


class CompiledPanel(NamedTuple):
    panel: Panel
    template: Template

    def render(self, address: str, variables: Row, tokens: dict[str, Row]) -> Markup:
        """Returns the panel's HTML, from the variables that it loaded and the tokens that the whole page knows."""
        return Markup(render_template(self.template, **variables | {"address": address, "tokens": tokens}))


@dataclass(frozen=True)
class Panels:
    """The plugins' panels by name, in the order in which they are shown."""

    contract_tabs: dict[str, CompiledPanel]
    account_sections: dict[str, CompiledPanel]

    @classmethod
    def compile(cls, extensions: Extensions, jinja: Environment, core_tabs: Collection[str]) -> Self:
        """Raises PluginError if a template does not compile, or if a name is taken, perhaps by one of `core_tabs`."""
        return cls(
            _compile("explorer tab", [*extensions.with_plugins(ContractTab)], jinja, core_tabs),
            _compile("explorer section", [*extensions.with_plugins(AccountSection)], jinja, ()),
        )


def _compile(
    what: str, panels: list[tuple[str, Panel]], jinja: Environment, taken: Collection[str]
) -> dict[str, CompiledPanel]:
    compiled = {}
    for panel in sorted(by_name(what, panels, attrgetter("name"), taken).values(), key=attrgetter("order")):
        try:
            compiled[panel.name] = CompiledPanel(panel, jinja.from_string(_PRELUDE + panel.template))
        except TemplateSyntaxError as error:
            raise PluginError(f"the template of the {what} {panel.name}, line {error.lineno}: {error}") from error
    return compiled
