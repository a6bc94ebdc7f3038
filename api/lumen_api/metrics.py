"""Serves Prometheus metrics: those of requests, summed over the workers, and those that the indexer stores.

A *gap* is ledgers that are wanted and not held. A *hole* is ledgers between wanted ranges that nobody asked for.
"""

import time
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from apiflask import APIBlueprint
from flask import Response, current_app
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from prometheus_flask_exporter import PrometheusMetrics

from lumen_api.access.guard import needs
from lumen_api.backend import backend
from lumen_api.http import shapes
from lumen_api.reader import Reader
from lumen_api.webhooks import deliveries
from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.coverage.progress import TABLE_FAILURES, read_counts, read_progress

routes = APIBlueprint("metrics", __name__)

ROUTE = "lumen.route"
"""The key in a request's WSGI environment of the rule that it matched, which labels its metrics."""

_PREFIX = "lumenqraph_"
_BUCKETS_MS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000)
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}


_STORED_COUNTERS = {
    "rpc_calls": "Requests to RPC servers.",
    "rpc_errors": "Those that failed.",
    "rpc_errors_32001": "Those that ran over the server's time budget.",
    "spec_fetch_failures": "Failed fetches of an instance or a WASM.",
    deliveries.DELIVERED: "Webhook deliveries made.",
    deliveries.FAILED: "Those given up on.",
}


class _DatabaseCollector(Collector):
    """Reads the stored metrics from the database at each scrape."""

    def collect(self) -> list[Metric]:
        return backend().db.read(lambda reader: list(_read_stored_metrics(reader)))


def _read_stored_metrics(reader: Reader) -> Iterator[Metric]:
    """Yields the indexer's progress and counters, the webhook backlog, and each table's missing ledgers."""
    progress, counts = read_progress(reader.connection), read_counts(reader.connection)
    pending, oldest = deliveries.backlog(reader.connection)
    gauges = [
        ("indexer_lag_ledgers", "Ledgers between the newest indexed one and the tip.", progress.lag),
        ("indexer_last_processed_ledger", "The newest indexed ledger.", progress.last_ledger),
        ("indexer_chain_tip_ledger", "The newest ledger seen on the chain.", progress.chain_tip),
        ("indexer_lag_seconds", "Seconds since the newest indexed ledger closed.", progress.seconds_since_close),
        ("events_total", "Events stored now.", progress.events_stored),
        ("webhook_pending_backlog", "Webhook deliveries still to be made.", pending),
        ("webhook_oldest_pending_age_seconds", "The age of the oldest.", oldest),
    ]
    for name, description, value in gauges:
        yield GaugeMetricFamily(_PREFIX + name, description, max(value or 0, 0))
    yield CounterMetricFamily(_PREFIX + "indexer_ingested", "Events ever written.", progress.events_ingested)
    yield CounterMetricFamily(_PREFIX + "indexer_errors", "Jobs that failed in whole or in part.", progress.errors)
    for name, description in _STORED_COUNTERS.items():
        yield CounterMetricFamily(_PREFIX + name, description, counts.get(name, 0))

    gaps = GaugeMetricFamily(_PREFIX + "gap_ledgers", "Ledgers asked for and missing.", labels=["table"])
    lags = GaugeMetricFamily(_PREFIX + "table_lag_ledgers", "From its newest ledger to the tip.", labels=["table"])
    failures = CounterMetricFamily(_PREFIX + "table_failures", "Jobs in which its plugin failed.", labels=["table"])
    holes = GaugeMetricFamily(_PREFIX + "hole_ledgers", "Ledgers between ranges, never asked for.", labels=["table"])
    states = GaugeMetricFamily(_PREFIX + "table_ledgers", "Ledgers in each state.", labels=["table", "state"])
    for table, spec in reader.tables().items():
        status = reader.status(spec)
        gaps.add_metric([table], status.gaps.size)
        holes.add_metric([table], status.holes.size)
        for state, ledgers in status.states._asdict().items():
            states.add_metric([table, state], ledgers.size)
        failures.add_metric([table], counts.get(TABLE_FAILURES + (spec.latest_of or table), 0))
        if wanted := list(Ranges.union(status.wanted.values())):
            newest = max((span.last for span in status.states.held), default=wanted[0].first - 1)
            lags.add_metric([table], max((progress.chain_tip or 0) - newest, 0))
    yield from (gaps, holes, states, lags, failures)


class RequestMetrics:
    """A worker's counts and timings of requests. They go on when its application is replaced."""

    def __init__(self) -> None:
        registry, labels = CollectorRegistry(), ["route", "method"]
        self.exporter = PrometheusMetrics(None, path=None, export_defaults=False, registry=registry)
        self._requests = Counter(_PREFIX + "api_requests", "Requests answered.", registry=registry)
        durations = Histogram(
            _PREFIX + "http_request_duration_ms", "Time to answer.", labels, buckets=_BUCKETS_MS, registry=registry
        )
        # This is a gauge, because a counter's name would gain `_total`, and Lumenqraph's dashboards use this one.
        statuses = Gauge(
            _PREFIX + "http_request_status",
            "Requests by status.",
            [*labels, "status"],
            multiprocess_mode="sum",
            registry=registry,
        )
        self._enriched = Counter(_PREFIX + "events_enriched", "Events served with `enriched`.", registry=registry)
        self._not_enriched = Counter(_PREFIX + "events_not_enriched", "Events served without it.", registry=registry)

        @cache
        def series(route: str, method: str, status: str) -> tuple[Histogram, Gauge]:
            """Returns the duration and status series for these labels. Looking them up is slow, so they are cached."""
            return durations.labels(route, method), statuses.labels(route, method, status)

        self._series = series

    def count_enriched(self, with_field: int, without_field: int) -> None:
        """Counts events that were served with and without the field `enriched`."""
        for counter, count in ((self._enriched, with_field), (self._not_enriched, without_field)):
            if count:
                counter.inc(count)

    def counting(self, app: WSGIApplication) -> WSGIApplication:
        """Wraps `app` in middleware that counts its requests, and times each until its reply starts."""

        def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            started = time.perf_counter()

            def start(status: str, *rest: Any) -> Any:
                route, method = environ.get(ROUTE, "unmatched"), environ["REQUEST_METHOD"]
                durations, answers = self._series(route, method if method in _METHODS else "other", status[:3])
                self._requests.inc()
                durations.observe((time.perf_counter() - started) * 1000)
                answers.inc()
                return start_response(status, *rest)

            return app(environ, start)

        return serve


@routes.get("/metrics")
@needs("nothing")
@routes.output(shapes.Text, content_type="text/plain")
def metrics() -> Response:
    """Prometheus metrics."""
    served, _ = current_app.extensions["metrics"].exporter.generate_metrics()
    return Response(served.encode() + generate_latest(_DatabaseCollector()), content_type="text/plain; version=0.0.4")
