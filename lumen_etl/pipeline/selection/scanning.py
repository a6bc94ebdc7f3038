"""Reads ledgers from any source for a *survey*, which looks for the contracts that some selectors match.

A selector such as `factory:C…` or `wasm:any` chooses contracts by a rule. Nothing in this module uses a database.
"""

import warnings
from collections.abc import Collection, Generator, Iterator
from contextlib import closing

import polars as pl

from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.chain.selectors import ANY_WASM, FACTORY, is_selector
from lumen_etl.pipeline.batch import in_batches
from lumen_etl.pipeline.export import parts
from lumen_etl.pipeline.selection.findings import Findings
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.sources.base import Source, check_ledgers
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.extract.layout import CHANGES, EVENTS
from lumen_etl.sources.extract.reader import Extract
from lumen_etl.sources.lake import Lake
from lumen_etl.sources.rpc_ledgers import RpcLedgers
from lumen_etl.store.coverage.groups import NO_SUCH_CONTRACT
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.xdr.scan import ScannedLedger

_THREADS = min(CORES, 8)


def survey(
    sources: Sources, source: Source, span: Span, selectors: Collection[str], max_protocol: int | None = None
) -> Generator[tuple[Span, Findings]]:
    """Yields what these selectors need to know of each part of the span, in order. `source` must have whole ledgers."""
    network, is_for_factories = sources.network, all(selector.startswith(FACTORY) for selector in selectors)
    if isinstance(source, Extract):
        if is_for_factories:
            yield from search_extract(source, span)
        else:
            yield from ((part, Findings.of_ledgers(part, rows, network)) for part, rows in source.frames(Scope(span)))
        return

    def examine(ledgers: list[ScannedLedger]) -> tuple[Span, Findings]:
        part, frames = Span(ledgers[0].header.sequence, ledgers[-1].header.sequence), parts.decode(ledgers).frames
        return part, Findings.of_code(part, frames) if is_for_factories else Findings.of_ledgers(part, frames, network)

    assert isinstance(source, Lake | RpcLedgers)
    scanned = source.read(Scope(span), keep=True) if isinstance(source, RpcLedgers) else source.read(Scope(span))
    with closing(scanned):
        batches = in_batches(check_ledgers(scanned, max_protocol))
        yield from ordered_map(examine, batches, threads=_THREADS, ahead=_THREADS + 1)


def search_extract(extract: Extract, span: Span) -> Iterator[tuple[Span, Findings]]:
    """Yields the deployments and upgrades in each part of the span. It fetches only the row groups that have some."""
    first = span.first
    for scope in extract.code_changes(span):
        for part, frames in extract.frames(scope):
            # A row group also has rows of other contracts, and which ones depends on how the extract was written.
            own = {
                name: frames[name].filter(pl.col("contract_id").is_in(scope.contracts)) for name in (EVENTS, CHANGES)
            }
            yield Span(first, part.last), Findings.of_code(part, frames | own)
            first = part.last + 1
    if first <= span.last:
        yield Span(first, span.last), Findings()


def extracted_before(sources: Sources, ledger: int, selectors: Collection[str]) -> Ranges:
    """Returns the extract's ledgers before this one, if a selector can gain by their deployments and upgrades."""
    if sources.extract and any(selector != ANY_WASM for selector in selectors):
        return sources.extract.ledgers & Ranges([(FIRST_LEDGER, ledger - 1)])
    return Ranges()


def expand_without_database(sources: Sources, span: Span, selection: frozenset[str]) -> frozenset[str]:
    """Returns the contracts that a selection of addresses and selectors stands for in a span. Empty means all.

    It warns if ledgers that the source lacks, or that were not read, may have deployed more of them.
    """
    if not (selectors := frozenset(filter(is_selector, selection))):
        return selection
    contracts, references = set(selection - selectors), Findings()
    created_at = dict.fromkeys(selectors, FIRST_LEDGER)
    for findings in _findings_up_to(sources, span, selectors):
        references.executables |= findings.references
        contracts.update(*map(findings.matches, selectors))
        created_at = {selector: findings.creation_of(selector) or since for selector, since in created_at.items()}
    searched = extracted_before(sources, span.first, selectors) | Ranges([span])
    for selector in sorted(selectors - {ANY_WASM}):
        if unsearched := Ranges([(created_at[selector], span.last)]) - searched:
            problem = f"{selector} may lack contracts deployed in ledgers {unsearched}"
            warnings.warn(f"{problem}; read from an extract that has those ledgers too", stacklevel=3)
    return frozenset(contracts.union(*map(references.matches, selectors)) or [NO_SUCH_CONTRACT])


def _findings_up_to(sources: Sources, span: Span, selectors: frozenset[str]) -> Iterator[Findings]:
    """Yields the findings of the span, and before them those of any earlier ledgers in the extract."""
    for earlier in extracted_before(sources, span.first, selectors):
        assert sources.extract
        yield from (findings for _, findings in search_extract(sources.extract, earlier))
    first = span.first
    while first <= span.last:
        source, part = sources.pick(Span(first, span.last), with_state=True)
        yield from (findings for _, findings in survey(sources, source, part, selectors))
        first = part.last + 1
