"""Defines the *panels* that a plugin can add to the explorer: tabs of a page, and sections of a page's overview."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeVar

from lumen_etl.chain.addresses import is_muxed_account, split_muxed
from lumen_etl.plugin.api.listings import Row
from lumen_etl.plugin.api.parameters import Parameters
from lumen_etl.plugin.api.reading import TableReader

P = TypeVar("P", bound=Parameters)


@dataclass(frozen=True)
class PanelRequest:
    """The request for an explorer page that a tab or a section is part of."""

    address: str
    """The contract, account, transaction hash or search text that the page is about. It is empty on the home page."""
    query: Mapping[str, str]
    ledger: int | None = None
    """The ledger of the transaction, on a transaction's page."""

    @property
    def account(self) -> str:
        """The address without its muxed id, if it has one. Only a payment records that id."""
        return split_muxed(self.address)[0] if is_muxed_account(self.address) else self.address

    def parameters(self, model: type[P], *names: str, limit: int = 25) -> P:
        """Returns the model with this `limit`, and with `after` and `names` from the query unless they are blank."""
        given = {name: text for name in ("after", *names) if (text := self.query.get(name, "").strip())}
        return model.model_validate({"limit": limit, **given})


class FormField(NamedTuple):
    """A field of the form above a tab, which sets the query parameter `name`. With `choices` it is a menu."""

    name: str
    label: str
    choices: Sequence[str] = ()


@dataclass(frozen=True)
class Panel:
    """A part of an explorer page."""

    name: str
    load: Callable[[TableReader, PanelRequest], Row]
    """Returns the template's variables. What it has under `tokens` is added to the tokens that the page knows."""
    template: str
    """Jinja source, whose output is escaped. It also gets `address`, `tokens`, `request` and the macros `parts`."""
    order: int = 100
    """Panels with lower numbers come first."""
    _: KW_ONLY
    applies: Callable[[TableReader, str], bool] = lambda reader, address: True
    """Returns whether the page of this address should have the panel. It runs for every page, so it must be quick."""


@dataclass(frozen=True, kw_only=True)
class Tab(Panel):
    """A panel with a URL of its own, of which `name` is the last part."""

    label: str = ""
    """The tab's text, if that is not its name."""
    fields: Sequence[FormField] = ()
    """The form is shown even if `load` raises, so that the visitor can correct it."""


class ContractTab(Tab):
    """A tab of a contract's page."""


class AccountTab(Tab):
    """A tab of an address's page."""


class ContractSection(Panel):
    """A section of a contract's overview. Any `figures` that `load` returns go to the top of the page."""


class AccountSection(Panel):
    """A section of an address's overview. Any `figures` that `load` returns go to the top of the page."""


class TransactionSection(Panel):
    """A section of a transaction's page."""


class HomeSection(Panel):
    """A section of the home page."""


class SearchSection(Panel):
    """A section of the results of a search whose text is no address or id. It should be blank if it has no result."""
