"""Finds what unfiltered ledgers show about contracts: who deployed them, which code they run, and where they have rows.

A *selector* such as `factory:C…` or `wasm:any` chooses contracts by such facts. An *executable* names some code, as
`contracts.timeline` writes it. Its *subject* is a contract, or a reference: a storage entry through which one contract
chooses the code of others. An *asset contract* is the built-in contract of a classic token, and has no WASM.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.chain.selectors import ANY_WASM, FACTORY, WASM
from lumen_etl.contracts.calls import ASSET_INTERFACE
from lumen_etl.contracts.timeline import ASSET, UNKNOWN, is_reference
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.interfaces.observations import observations_in
from lumen_etl.plugin.values import key, topic
from lumen_etl.sources.extract.layout import CHANGES, EVENTS, TOUCHED, TRADES, TRANSACTIONS
from lumen_etl.store.coverage.surveys import ACTIVITY_STEP
from lumen_etl.store.schema.tables import ACCOUNT_CHANGES, CALLS

# The host reports its own setting up of an asset contract as a call of `init_asset`.
_ASSET_FUNCTIONS = ["init_asset", *(function.name for function in ASSET_INTERFACE.functions)]
_ASSET_STORAGE_KEYS = ["Balance", "Allowance"]

Frames = Mapping[str, pl.DataFrame]
"""The rows of each of an extract's tables, by name."""


class Deployment(NamedTuple):
    """A transaction that created WASM contracts."""

    ledger: int
    created: frozenset[str]
    participants: frozenset[str]
    """The contracts that it called or touched. A ledger does not record the deployer, which is one of these."""


@dataclass
class Findings:
    """What some ledgers show about contracts."""

    deployments: list[Deployment] = field(default_factory=list)
    executables: set[tuple[str, str]] = field(default_factory=set)
    """Each subject with each executable that it was seen to have."""
    event_count: int = 0
    """The number of events that were read, which is shown as progress."""
    unlike_assets: set[str] = field(default_factory=set)
    """The contracts that did something which no asset contract does, and so must run WASM."""
    activity: set[tuple[str, int]] = field(default_factory=set)
    """Each contract with the number of each block of ledgers in which it has rows. Evident assets are left out."""

    @classmethod
    def of_code(cls, span: Span, frames: Frames) -> "Findings":
        """Returns the deployments and executables in these rows, which is all that a factory needs."""
        events, changes = (frames[name].with_columns(wanted=True) for name in (EVENTS, CHANGES))
        observations = observations_in(Batch(span, events, changes))
        executables = {(subject, seen.executable) for subject, each in observations.items() for seen in each}
        assets = [subject for subject, executable in executables if executable == ASSET]
        instances = changes.filter(~pl.col("contract_id").is_in(assets), change_type="created")
        created = instances.filter(key().is_instance_key()).group_by("ledger", "tx_hash").agg("contract_id")
        rows = created.join(frames[TRANSACTIONS].select("ledger", "tx_hash", TOUCHED), on=["ledger", "tx_hash"])
        deployments = [
            Deployment(ledger, frozenset(contracts), frozenset(touched))
            for ledger, contracts, touched in rows.select("ledger", "contract_id", TOUCHED).iter_rows()
        ]
        return cls(deployments, executables, len(events))

    @classmethod
    def of_ledgers(cls, span: Span, frames: Frames, network: Network) -> "Findings":
        """Returns all that these whole ledgers show."""
        findings = cls.of_code(span, frames)
        # Every event of an asset contract ends with the asset's name, from which the contract's address is derived.
        # The exception is the fee event of the native asset.
        events = frames[EVENTS].unique("contract_id", keep="last")
        last_topics = events.select("contract_id", topics=pl.col("topics").list.tail(1))
        names = last_topics.select("contract_id", topic(0).string()).iter_rows()
        assets = {emitter for emitter, name in names if name and network.asset_contract(name) == emitter}
        assets |= {"", network.asset_contract("native") or ""}
        assets |= {subject for subject, executable in findings.executables if executable == ASSET}
        assets.update(frames[ACCOUNT_CHANGES.name]["contract_id"].unique())
        assets.update(*(frames[TRADES][side].unique() for side in ("sell_token", "buy_token")))

        findings.unlike_assets = ({*events["contract_id"]} | _with_own_functions_or_storage(frames)) - assets
        touches = frames[TRANSACTIONS].select("ledger", contract_id=TOUCHED).explode("contract_id").drop_nulls()
        places = (rows.select("contract_id", "ledger") for rows in (touches, *frames.values()) if "contract_id" in rows)
        blocks = pl.concat(places).with_columns(pl.col("ledger") // ACTIVITY_STEP).unique()
        findings.activity = {(contract, block) for contract, block in blocks.iter_rows() if contract not in assets}
        return findings

    def matches(self, selector: str) -> dict[str, int]:
        """Returns the contracts that a selector matches, each with the first ledger in which it can have rows."""
        if selector.startswith(FACTORY):
            factory = selector.removeprefix(FACTORY)
            deployments = (one for one in self.deployments if factory in one.participants)
            return {child: one.ledger for one in deployments for child in one.created} | {factory: FIRST_LEDGER}
        subjects = defaultdict(set)
        for subject, executable in self.executables:
            subjects[executable].add(subject)
        if selector == ANY_WASM:
            found = self.unlike_assets.union(*(subjects[code] for code in subjects.keys() - {ASSET, UNKNOWN}))
        else:
            direct = subjects[selector.removeprefix(WASM)]
            found = direct.union(*(subjects[subject] for subject in direct if is_reference(subject)))
        return {subject: FIRST_LEDGER for subject in found if not is_reference(subject)}

    def creation_of(self, selector: str) -> int | None:
        """Returns the ledger that created a selector's factory, or None if it has none or that was not seen."""
        return next((one.ledger for one in self.deployments if selector.removeprefix(FACTORY) in one.created), None)

    @property
    def references(self) -> set[tuple[str, str]]:
        """Those of `executables` in which the subject or the executable is a reference."""
        return {pair for pair in self.executables if any(map(is_reference, pair))}

    @property
    def of_unknown_code(self) -> set[str]:
        """The active contracts whose executable these ledgers do not show."""
        return {contract for contract, _ in self.activity} - {subject for subject, _ in self.executables}


def _with_own_functions_or_storage(frames: Frames) -> set[str]:
    """Returns the contracts with a function, an inner call or a storage key that an asset contract cannot have."""
    calls = frames[CALLS.name]
    # A failed call proves nothing about its callee, since anyone can name a function that does not exist.
    callees = calls.filter("successful", ~pl.col("function").is_in(_ASSET_FUNCTIONS))["contract_id"]
    callers = calls.filter(pl.col("caller").str.starts_with("C"), pl.col("function") != "__check_auth")["caller"]
    is_asset_key = key().is_instance_key() | key().item(0).symbol().is_in(_ASSET_STORAGE_KEYS).fill_null(False)
    owners = frames[CHANGES].filter(~is_asset_key)["contract_id"]
    return {*callees.unique(), *callers.unique(), *owners.unique()}
