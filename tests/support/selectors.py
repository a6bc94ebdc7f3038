"""A chain with a factory, its pools and their look-alikes, and a way to load it by selectors."""

from stellar_sdk import scval

from lumen_etl.chain.ranges import Span
from lumen_etl.pipeline.plan import gap_jobs
from lumen_etl.pipeline.table_choice import job_for
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.members import expand
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.testing import Chain, call, contract, event, instance, transaction, transfer, upgrade, write
from lumen_etl.testing.economy import USDC, USDC_ASSET, USERS

FACTORY, STRANGER, ADOPTER, QUIET = map(contract, ("a factory", "stranger", "adopter", "quiet"))
POOLS = {5: contract("pool 5"), 25: contract("pool 25"), 47: contract("pool 47")}
"""By the ledger in which the factory deploys each. The first is later upgraded to other code."""
POOL_CODE, OTHER_CODE = b"\x0a" * 32, b"\x0b" * 32
CHILDREN = {FACTORY, *POOLS.values()}
RUN_POOL_CODE = {*POOLS.values(), STRANGER, ADOPTER}
WASM_CONTRACTS = CHILDREN | RUN_POOL_CODE | {QUIET}
LAST = 59


def deployment(*children):
    """The factory leaves no event or storage change, so only the transaction shows that it took part."""
    return transaction(call(FACTORY, "deploy"), *(instance(child, POOL_CODE, created=True) for child in children))


def swap(pool, amount):
    amounts = {"amount_0_in": amount, "amount_0_out": 0, "amount_1_in": 0, "amount_1_out": amount + 1, "to": USERS[0]}
    return transaction(
        call(pool, "swap"),
        transfer(USDC, USERS[0], pool, amount, asset=USDC_ASSET),
        write(USDC, ["Balance", pool], amount),
        event(pool, [scval.to_string("SoroswapPair"), "swap"], amounts),
        write(pool, "reserve", amount),
        fee=100,
    )


def activity(ledger):
    """The transactions of one ledger."""
    once = {
        3: [instance(FACTORY, OTHER_CODE, created=True)],
        # The factory also deploys an asset's contract, which is the asset's and not the factory's.
        4: [transaction(call(FACTORY, "wrap"), instance(USDC, None, created=True))],
        # Until it emits an event, nothing tells QUIET from an asset.
        8: [transaction(call(QUIET, "balance", USERS[0]))],
        25: [instance(STRANGER, POOL_CODE, created=True)],
        30: [transaction(upgrade(POOLS[5], POOL_CODE, OTHER_CODE), instance(POOLS[5], OTHER_CODE))],
        44: [transaction(upgrade(ADOPTER, OTHER_CODE, POOL_CODE), instance(ADOPTER, POOL_CODE))],
        50: [event(QUIET, ["hello"])],
    }
    deployed = [deployment(POOLS[ledger])] if ledger in POOLS else []
    traded = [pool for since, pool in (*POOLS.items(), (25, STRANGER)) if since <= ledger and ledger % 3 != 0]
    always = [transfer(USDC, USERS[0], USERS[1], ledger, asset=USDC_ASSET), event(ADOPTER, ["tick"], ledger)]
    return [*once.get(ledger, []), *deployed, *(swap(pool, ledger) for pool in traded), *always]


def factory_chain(last=LAST, **options):
    chain = Chain(**options)
    while chain.latest < last:
        chain.close(*activity(chain.latest + 1))
    return chain


def load(site, *spans, fills_gaps=True, **settings):
    """Stores each span for what the settings choose, as Dagster's runs do, and then the gaps, as its sensor does."""
    with site.pipeline(**settings) as pipeline:
        for span in spans:
            scope = Scope(Span(*span), expand(pipeline.prepare_database(), pipeline.settings.selection))
            job = job_for(pipeline.catalog, pipeline.sources, scope, pipeline.settings.tables)
            record_wanted(pipeline.connection, scope, with_state=job.with_state, only=job.chosen)
            assert not pipeline.run(job).problems
        for job in (
            gap_jobs(pipeline.prepare_database(), ALL_LEDGERS, pipeline.catalog.everything) if fills_gaps else ()
        ):
            assert not pipeline.run(job).problems


def members(site):
    return {row["contract_id"] for row in site.query("select contract_id from lumen.members")}
