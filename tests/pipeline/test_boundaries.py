"""A plugin whose rows depend on batch boundaries is caught, and a correct one never is."""

import itertools

import polars as pl
import pytest

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.transform.boundaries import BoundaryCheck
from lumen_etl.pipeline.transform.preview import preview
from lumen_etl.pipeline.transform.runner import Constants, run_plugins
from lumen_etl.plugin import Amount, Float, table, value
from lumen_etl.testing import Chain, contract, event, rows_of, write_lake
from lumen_etl.xdr.scan import Scanner

AMOUNT, CALLS = pl.col("amount"), itertools.count()


@pytest.fixture(scope="module")
def deposits():
    chain = Chain()
    for ledger in range(12):
        chain.close(*(event(contract(f"vault {n % 2}"), ["deposit"], 7 * ledger + n + 1) for n in range(3)))
    return chain


def plugin(compute, column=Amount, **options):
    def totals(events):
        next(CALLS)
        return compute(events.with_columns(amount=value().i128()))

    return table(columns=[column("amount")], **options)(totals)


def outcome(chain, declared, check, ledgers=12):
    scanner = Scanner(network=chain.network)
    batch = Batch.of([scanner.scan_one(chain.meta(chain.first + n)) for n in range(ledgers)])
    constants = Constants(chain.network, Settings.model_construct())
    return run_plugins(list(Catalog([declared]).appends.values()), batch, constants, check)["totals"]


def running(rows):
    return rows.with_columns(AMOUNT.cum_sum())


DEPENDENT = {
    "running total": running,
    "running total by key": lambda rows: rows.with_columns(AMOUNT.cum_sum().over("contract_id")),
    "previous row": lambda rows: rows.with_columns(AMOUNT.shift()),
    "next row": lambda rows: rows.with_columns(AMOUNT.shift(-1)),
    "batch total": lambda rows: rows.group_by("contract_id").agg(pl.last("event_id"), AMOUNT.sum()),
    "first of each key": lambda rows: rows.unique("contract_id", keep="first"),
    "last of each key": lambda rows: rows.unique("contract_id", keep="last"),
}


@pytest.mark.parametrize("name", DEPENDENT)
@pytest.mark.parametrize("ledgers", [2, 12])
def test_a_dependence_is_caught_and_remembered(deposits, name, ledgers):
    declared, check = plugin(DEPENDENT[name]), BoundaryCheck()
    for size in (ledgers, 1):
        assert "totals depends on batch boundaries" in str(outcome(deposits, declared, check, size))


def test_a_hidden_table_is_caught_too(deposits):
    assert isinstance(outcome(deposits, plugin(running, newest_per="contract_id"), BoundaryCheck()), PluginError)


CORRECT = {
    "total within a ledger": plugin(lambda rows: rows.with_columns(AMOUNT.cum_sum().over("ledger"))),
    "any order": plugin(lambda rows: rows.sample(fraction=1, shuffle=True)),
    "type by size": plugin(lambda rows: rows.cast({"amount": pl.String}) if len(rows) > 20 else rows),
    "rounding": plugin(lambda rows: rows.with_columns(AMOUNT.cast(float) + 1e-12 * len(rows)), Float),
    "a clock": plugin(lambda rows: rows.with_columns(amount=pl.lit(next(CALLS)))),
    "only what is kept": plugin(DEPENDENT["last of each key"], newest_per="contract_id"),
}


@pytest.mark.parametrize("name", CORRECT)
def test_other_plugins_are_not_accused(deposits, name):
    assert isinstance(outcome(deposits, CORRECT[name], BoundaryCheck()), pl.DataFrame)


def test_the_check_stops_after_a_few_batches(deposits):
    declared, check, calls = plugin(lambda rows: rows), BoundaryCheck(), []
    for _ in range(5):
        before = next(CALLS)
        outcome(deposits, declared, check)
        calls.append(next(CALLS) - before - 1)
    assert calls == [3, 3, 3, 1, 1]


def test_a_build_a_preview_and_rows_of_point_to_rollup(site, deposits):
    site.install(declared := plugin(running))
    report = site.load(write_lake(deposits, site.folder / "lake"), deposits.first, deposits.latest)
    advice = "totals depends on batch boundaries.*declare a `rollup`"
    with pytest.raises(PluginError, match=advice):
        raise report.tables["totals"].error
    assert (len(site.rows("events")), site.rows("totals")) == (36, [])
    with site.pipeline() as pipeline, pytest.raises(PluginError, match=advice):
        preview(pipeline.database, pipeline.constants, site.catalog, "totals", Span(2, 13), 1)
    with pytest.raises(AssertionError, match=advice):
        rows_of(declared, deposits)
