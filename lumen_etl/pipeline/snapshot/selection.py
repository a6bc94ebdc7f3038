"""Works out which contracts a snapshot is for, when the settings have selectors such as `--factory` and `--wasm`.

The contracts that a selector matches are its *members*. A checkpoint has every contract's code, so it gives all the
members of a WASM hash. It does not say who deployed a contract, but a factory's storage usually lists its pools.
"""

import re
from contextlib import closing
from itertools import islice

import polars as pl

from lumen_etl.chain.addresses import contract_address
from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges
from lumen_etl.chain.selectors import ANY_WASM, FACTORY, is_selector
from lumen_etl.contracts.timeline import ASSET
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.selection.findings import Deployment, Findings
from lumen_etl.pipeline.selection.surveyor import record_findings
from lumen_etl.pipeline.snapshot.executables import executables_in
from lumen_etl.pipeline.snapshot.loader import Progress, has_snapshot, open_archive
from lumen_etl.store.coverage.groups import groups_in
from lumen_etl.store.coverage.members import expand

_CONTRACT_ADDRESS = re.compile(rb"\0\0\0\x12\0\0\0\x01(.{32})", re.DOTALL)  # An ScVal Address of a contract, in XDR.


def has_snapshot_of_selection(pipeline: Pipeline) -> bool:
    """Returns whether the settings' contracts have a snapshot. A selector has one if its first member has."""
    settings = pipeline.settings
    if ANY_WASM in settings.selection:
        return has_snapshot(pipeline, frozenset())
    groups = groups_in(expand(pipeline.prepare_database(), settings.selection))
    firsts = [contract for group in groups for contract in islice(group.numbers, 1)]
    return len(firsts) == len(groups) and has_snapshot(pipeline, settings.contract_ids.union(firsts))


def contracts_to_load(pipeline: Pipeline, ledger: int | None, on_progress: Progress) -> frozenset[str]:
    """Returns the contracts to load from the checkpoint at `ledger`, or the newest. An empty set means all of them.

    For a factory or a hash, it reads the checkpoint and adds to their members. `any` loads every contract, since
    recording a snapshot for each WASM contract by name would slow every write.
    """
    selection = pipeline.settings.selection
    if ANY_WASM in selection:
        return frozenset()
    if selectors := list(filter(is_selector, selection)):
        checkpoint, findings = _read_findings(pipeline, ledger, on_progress)
        for selector in selectors:
            # A factory's storage need not list every contract that it deployed, so no ledger counts as searched for it.
            searched = Ranges([] if selector.startswith(FACTORY) else [(FIRST_LEDGER, checkpoint)])
            record_findings(pipeline.prepare_database(), [selector], findings, searched=searched)
    return expand(pipeline.prepare_database(), selection)


def _read_findings(pipeline: Pipeline, ledger: int | None, on_progress: Progress) -> tuple[int, Findings]:
    """Returns the checkpoint's ledger, and findings with each contract's code.

    The WASM contracts that a factory's storage names count as its deployments.
    """
    archive, findings = open_archive(pipeline.settings, pipeline.database.network), Findings()
    named = {factory: set[str]() for factory in pipeline.settings.factory_ids}
    checkpoint = archive.checkpoint(ledger)
    entries = archive.entries(checkpoint, (), lambda done, size: on_progress("finding", done / size))
    with closing(entries):
        for batch in entries:
            findings.executables.update(executables_in(batch, frozenset()).select("subject", "executable").iter_rows())
            storage = (
                batch.changes.drop_nulls("value").vstack(batch.archived).filter(pl.col("contract_id").is_in(named))
            )
            for factory, key, value in storage.select("contract_id", "key", "value").iter_rows():
                named[factory].update(map(contract_address, _CONTRACT_ADDRESS.findall(key + value)))
    with_wasm = {subject for subject, executable in findings.executables if executable != ASSET}
    for factory, contracts in named.items():
        children = frozenset(contracts & with_wasm - {factory})
        findings.deployments.append(Deployment(FIRST_LEDGER, children, frozenset([factory])))
    return checkpoint.ledger, findings
