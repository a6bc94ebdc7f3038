"""One round: a scenario run through its faults, and judged."""

import json
import random
import time
from contextlib import ExitStack, closing

import httpx
from werkzeug.wrappers import Response

from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.cursors import Cursor
from lumen_etl.store import locators
from lumen_etl.store.coverage import ALL_LEDGERS
from lumen_etl.store.database import connect
from lumen_etl.testing import DevRpc, LakeReplay, write_lake
from tests import fold_consumer
from tests.harness import Site, http_server
from tests.simulation.scenario import Scenario
from tests.simulation.services import Services

FAULT_RATE = 0.05
_SECS_A_LEDGER = 0.35
_QUICK = {"poll_interval_secs": 0.1, "webhook_tick_secs": 0.2, "webhook_total_timeout_secs": 1, "api_workers": 1}
_HOOKS = {
    "events": ("event_id", "contract_id", "tx_hash", "decoded_topics", "decoded_value"),
    "transfers": ("event_id", "contract_id", "from_addr", "to_addr", "amount"),
}


def play(seed, cluster, folder, *, small_disk=None, sabotage=None):
    """Returns what differs from a clean run, and how the services' processes ended."""
    scenario = Scenario.of(seed)
    chain = scenario.chain
    clean, site, sink = (_new_site(cluster, name, folder, scenario) for name in ("clean", "faulty", "sink"))
    clean.load(lake := write_lake(chain, folder / "lake"), chain.first, chain.latest)
    sink.query(fold_consumer.SCHEMA)
    with site.pipeline(lake_url=str(lake)) as pipeline:
        assert pipeline.connection  # Declares the tables, so that they can be subscribed to.
    live, received = LakeReplay(lake, closed=scenario.followed_from - chain.first + 1), {name: set() for name in _HOOKS}
    site.options |= _QUICK | {"api_bind_addr": unused_address(), "webhook_allow_private_targets": "loopback"}
    site.options |= {"start_ledger": scenario.followed_from}
    api = f"http://{site.options['api_bind_addr']}"
    with ExitStack() as stack:
        rpc = stack.enter_context(DevRpc(live, fault_rate=FAULT_RATE, fault_seed=seed))
        receiver = stack.enter_context(http_server(_receiver(received, random.Random(seed))))
        services = stack.enter_context(closing(Services(site, seed, swaps=scenario.swaps, sabotage=sabotage)))
        services.start("serve", [[]])
        services.run_until(lambda: answers(f"{api}/livez"), "serving")
        _subscribe(site, api, receiver, chain.first)

        services.is_stormy, started = True, time.monotonic()
        services.start("follow", [["--rpc", rpc.url]])
        services.start("dispatch", [[]])
        services.start("consume", [[api, sink.url, chain.first, "tail"]])
        services.start("backfill", [[str(o).format(lake=lake, rpc=rpc.url) for o in own] for own in scenario.backfills])
        for pause, fault in scenario.faults:
            services.run_for(pause)
            while live.latest < min(
                scenario.followed_from + (time.monotonic() - started) / _SECS_A_LEDGER, chain.latest
            ):
                live.close()
            services.suffer(fault, cluster, small_disk)
        services.is_stormy, live.latest = False, chain.latest

        services.run_until(lambda: services.is_done("backfill"), "the end of the backfills")
        following = "select coalesce(follower_next, 0) from lumen.progress"
        services.run_until(lambda: site.value(following) > chain.latest, "catching up")
        services.kill("consume")
        services.start("consume", [[api, sink.url, chain.first, "to the end"]])
        services.run_until(lambda: services.is_done("consume"), "the end of consuming")
        services.run_until(_webhooks_settled(site, chain.latest), "the last webhook")
    return list(_differences(clean, site, sink, received)), services.endings


def _new_site(cluster, name, folder, scenario):
    with connect(cluster.url("postgres")) as connection:
        connection.execute(f"drop database if exists {name} with (force)")
        connection.execute(f"create database {name}")
    site = Site(cluster.url(name), folder)
    site.options["partition_ledgers"] = scenario.partition_ledgers
    return site


def _summary(table, row):
    return json.dumps([str(row[name]) if name == "amount" else row[name] for name in _HOOKS[table]], sort_keys=True)


def _receiver(received, rng):
    def answer(request):
        if rng.random() < FAULT_RATE:
            return Response(status=500)
        if not request.headers["x-lumenqraph-event"].startswith("feed."):
            received[request.path[1:]].add(_summary(request.path[1:], request.json))
        return Response()

    return answer


def _subscribe(site, api, receiver, first):
    headers = {"authorization": f"Bearer {site.new_key()}"}
    for table, terms in (("events", {}), ("transfers", {"kind": "table", "table": "transfers"})):
        body = {"url": f"{receiver}/{table}", "since": str(first), **terms}
        httpx.post(f"{api}/webhooks", json=body, headers=headers, trust_env=False, timeout=60).raise_for_status()


def _webhooks_settled(site, last):
    busy_at = time.monotonic()

    def is_settled():
        nonlocal busy_at
        places = site.query("select cursor, to_ledger from lumen.subscription_cursors")
        is_behind = any(place["to_ledger"] or Cursor.parse(place["cursor"]).ledger <= last for place in places)
        if is_behind or site.value("select count(*) from lumen.deliveries where status = 'pending'"):
            busy_at = time.monotonic()
        return time.monotonic() - busy_at > 1

    return is_settled


def _differences(clean, site, sink, received):
    expected, found = clean.dump(), site.dump()
    # A contract's versions also hold what RPC said of it, whenever it was asked.
    yield from (f"table {name}" for name in expected.keys() - {"versions"} if expected[name] != found[name])
    if any(site.standing(name).gaps for name in site.catalog.appends if name in expected):
        yield "gaps"
    with connect(site.url) as connection:
        for tx_hash, ledger in {(bytes.fromhex(row["tx_hash"]), row["ledger"]) for row in found["events"]}:
            size = site.options["partition_ledgers"]
            located = locators.locate(connection, [[locators.transaction_key(tx_hash)]], ALL_LEDGERS, size)
            if not any(ledger in own.ledgers for own in located):
                yield f"the locator of ledger {ledger}"

    moves = "select ledger, contract_id, from_addr, to_addr, amount from {} order by 1, 2, 3, 4, 5"
    if sorted(sink.query(moves.format("moves")), key=repr) != sorted(clean.query(moves.format("transfers")), key=repr):
        yield "the sink's rows"
    folded = f"""select contract_id, holder, sum(change) as amount from transfers, {fold_consumer.SIDES}
                 where holder is not null group by 1, 2 having sum(change) <> 0"""
    if sorted(sink.query("select * from holdings where amount <> 0"), key=repr) != sorted(
        clean.query(folded), key=repr
    ):
        yield "the sink's balances"
    for table, summaries in received.items():
        if summaries != {_summary(table, row) for row in expected[table]}:
            yield f"the webhooks of {table}"
