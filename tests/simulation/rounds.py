"""One round: a scenario run through its faults."""

import random
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
from werkzeug.wrappers import Response

from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.formats.cursors import Cursor
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.testing import DevRpc, LakeReplay, write_lake
from tests.simulation.judging import WEBHOOKS, differences, summary
from tests.simulation.scenario import SELECTED, Scenario
from tests.simulation.services import Services
from tests.support import fold_consumer
from tests.support.connections import reusing_connections
from tests.support.databases import MIGRATED, Databases
from tests.support.extracts import extract
from tests.support.harness import Site, http_server

FAULT_RATE = 0.05
_SECS_A_LEDGER = 0.35
_QUICK = {"poll_interval_secs": 0.2, "webhook_tick_secs": 0.5, "webhook_total_timeout_secs": 1, "api_workers": 1}


class Server(NamedTuple):
    """The PostgreSQL server that rounds are played on."""

    cluster: Cluster
    databases: Databases
    small_disk: Path | None
    """The disk that the server is on, if it may be filled."""


@reusing_connections()
def play(seed, server, folder, *, sabotage=None):
    """Returns the scenario, what differs from a clean run, and how the services' processes ended."""
    scenario = Scenario.of(seed)
    chain = scenario.chain
    clean, site, sink = (_new_site(server, name, folder, scenario) for name in ("clean", "faulty", "sink"))
    # The clean run's lake, the other lake and the RPC server's nodes each list changes in their own order.
    clean_lake, lake = (write_lake(chain, folder / f"lake-{node}", node_seed=node) for node in (100, 200))
    for span in scenario.indexed:
        clean.load(clean_lake, *span, contracts=SELECTED if scenario.selection else ())
    for span in scenario.extracted:
        extract(lake, folder / "extract", *span)
    sink.query(fold_consumer.SCHEMA)
    with site.pipeline(lake_url=str(lake)) as pipeline:
        pipeline.prepare_database()  # Declares the tables, so that they can be subscribed to.
    live = LakeReplay(lake, closed=scenario.followed_from - chain.first + 1)
    received = {name: set() for name in WEBHOOKS}
    site.options |= _QUICK | {"api_bind_addr": unused_address(), "webhook_allow_private_targets": "loopback"}
    site.options |= {"start_ledger": scenario.followed_from, "dump_url": str(folder / "dumps")}
    site.options |= scenario.selection
    api = f"http://{site.options['api_bind_addr']}"
    # Retention would overtake a consumer, as it is meant to, so then one reads only what is kept.
    consumed_from = chain.latest - scenario.retention + 1 if scenario.retention else chain.first
    with ExitStack() as stack:
        rpc = DevRpc(live, version=scenario.rpc_version, node_seed=seed, fault_rate=FAULT_RATE, fault_seed=seed)
        stack.enter_context(rpc).node_lags = [0, 0, 1]
        receiver = stack.enter_context(http_server(_receiver(received, random.Random(seed))))
        services = stack.enter_context(closing(Services(site, seed, swaps=scenario.swaps, sabotage=sabotage)))
        services.start("serve", [["serve"]])
        services.run_until(lambda: answers(f"{api}/livez"), "serving")
        _subscribe(site, api, receiver, chain.first)
        services.start("dispatch", [["dispatch"]])
        services.start("consume", [["consume", api, sink.url, consumed_from, "tail"]])

        stage = _Stage(scenario, site, services, server, live, rpc.url, lake)
        early, late = scenario.phases
        stage.run(early)
        if scenario.hole == "skipped, then filled" and not scenario.retention:
            services.run_until(lambda: _checkpoint(sink) > early.last_ledger, "the consumer passing the skip")
        stage.run(late)
        services.kill("consume")
        services.start("consume", [["consume", api, sink.url, consumed_from, "to the end"]])
        stage.operate(
            [["verify", "--lake", lake, "--extract", "extract"]] + [["dump", "transfers"]] * (not scenario.retention)
        )
        services.run_until(lambda: services.is_done("operator"), "verifying and dumping")
        services.run_until(lambda: services.is_done("consume"), "the end of consuming")
        services.run_until(_webhooks_settled(site, chain.latest), "the last webhook")
    return scenario, list(differences(scenario, clean, site, sink, received, consumed_from)), services.endings


@dataclass
class _Stage:
    scenario: Scenario
    site: Site
    services: Services
    server: Server
    live: LakeReplay
    rpc_url: str
    lake: object

    def operate(self, commands):
        filled = [[str(word).format(lake=self.lake, rpc=self.rpc_url) for word in command] for command in commands]
        self.services.start("operator", filled)

    def run(self, phase):
        services, live, site = self.services, self.live, self.site
        services.kill("follow")
        if self.scenario.retention and phase is self.scenario.phases[-1]:
            live.latest = phase.last_ledger - 2
        services.is_stormy, started, first = True, time.monotonic(), live.latest
        services.start("follow", [["follow", "--rpc", self.rpc_url]], **phase.follower)
        is_dumped = phase is self.scenario.phases[0] and not self.scenario.retention
        self.operate(phase.commands + [["dump", "transfers"]] * is_dumped)
        for pause, fault in phase.faults:
            services.run_for(pause)
            while live.latest < min(first + (time.monotonic() - started) / _SECS_A_LEDGER, phase.last_ledger):
                live.close()
            services.suffer(fault, self.server.cluster, self.server.small_disk)
        services.is_stormy, live.latest = False, phase.last_ledger

        services.run_until(lambda: services.is_done("operator"), "the end of the operator's commands")
        following = "select coalesce(follower_next, 0) from lumen.progress"
        services.run_until(lambda: site.value(following) > phase.last_ledger, "catching up")
        services.run_until(lambda: _first_unqueued(site) > phase.last_ledger, "the webhooks reaching the tip")


def _new_site(server, name, folder, scenario):
    site = Site(server.cluster.url(name), folder)
    site.options["partition_ledgers"] = scenario.partition_ledgers
    server.databases.drop(name)
    if name == "sink":
        server.databases.create(name, "template0")
    else:
        server.databases.create(name, MIGRATED, site.catalog.configured(site.settings()).specs)
    return site


def _receiver(received, rng):
    def answer(request):
        if rng.random() < FAULT_RATE:
            return Response(status=500)
        if not request.headers["x-lumenqraph-event"].startswith("feed."):
            received[request.path[1:]].add(summary(request.path[1:], request.json))
        return Response()

    return answer


def _subscribe(site, api, receiver, first):
    headers = {"authorization": f"Bearer {site.new_key()}"}
    for name, (terms, _) in WEBHOOKS.items():
        body = {"url": f"{receiver}/{name}", "since": str(first), **terms}
        httpx.post(f"{api}/webhooks", json=body, headers=headers, trust_env=False, timeout=60).raise_for_status()


def _checkpoint(sink):
    query = "select cursor from lumen_checkpoints where cursor is not null"
    if sink.value("select to_regclass('lumen_checkpoints')"):
        return max((Cursor.parse(row["cursor"]).ledger for row in sink.query(query)), default=0)
    return 0


def _first_unqueued(site):
    rows = site.query("select cursor from lumen.subscription_cursors where to_ledger is null")
    return min(Cursor.parse(row["cursor"]).ledger for row in rows)


def _webhooks_settled(site, last):
    busy_at = time.monotonic()
    busy = """select exists (select from lumen.deliveries where status = 'pending')
                  or exists (select from lumen.subscription_cursors where to_ledger is not null)"""

    def is_settled():
        nonlocal busy_at
        generation = site.value("select coalesce(max(id), 0) from lumen.rewinds")
        cursors = [Cursor.parse(row["cursor"]) for row in site.query("select cursor from lumen.subscription_cursors")]
        if any(cursor.ledger <= last or cursor.generation < generation for cursor in cursors) or site.value(busy):
            busy_at = time.monotonic()
        return time.monotonic() - busy_at > 0.5

    return is_settled
