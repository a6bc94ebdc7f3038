"""Prometheus metrics: requests, summed over the workers, and the indexer's stored counters."""

import time
from collections.abc import Iterator

from flask import Flask, Response, g, request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from prometheus_flask_exporter import PrometheusMetrics

from lumen_api.backend import backend
from lumen_etl.store.progress import read_progress

_PREFIX = "lumenqraph_"
_BUCKETS_MS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000)
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}


class _Indexer(Collector):
    def collect(self) -> Iterator[Metric]:
        progress = backend().read(read_progress)
        gauges = [
            ("indexer_lag_ledgers", "Ledgers between the newest indexed one and the tip.", progress.lag),
            ("indexer_last_processed_ledger", "The newest indexed ledger.", progress.last_ledger),
            ("indexer_chain_tip_ledger", "The newest ledger seen on the chain.", progress.chain_tip),
            ("indexer_lag_seconds", "Seconds since the newest indexed ledger closed.", progress.seconds_since_close),
            ("events_total", "Events stored now.", progress.events_stored),
        ]
        for name, description, value in gauges:
            yield GaugeMetricFamily(_PREFIX + name, description, max(value or 0, 0))
        yield CounterMetricFamily(_PREFIX + "indexer_ingested", "Events ever written.", progress.events_ingested)
        yield CounterMetricFamily(_PREFIX + "indexer_errors", "Jobs that failed in whole or in part.", progress.errors)
        gaps = GaugeMetricFamily(_PREFIX + "gap_ledgers", "Ledgers asked for and missing.", labels=["table"])
        for table, ledgers in backend().completeness(progress.revision).gaps_by_table.items():
            gaps.add_metric([table], ledgers.size)
        yield gaps


def install(app: Flask) -> None:
    registry = CollectorRegistry()
    exporter = PrometheusMetrics(app, path=None, export_defaults=False, registry=registry)
    requests = Counter(_PREFIX + "api_requests", "Requests answered.", registry=registry)
    labels = ["route", "method"]
    durations = Histogram(
        _PREFIX + "http_request_duration_ms", "Time to answer.", labels, buckets=_BUCKETS_MS, registry=registry
    )
    # A gauge, because a counter's name would gain `_total`, and Lumenqraph's dashboards use this one.
    statuses = Gauge(
        _PREFIX + "http_request_status",
        "Requests by status.",
        [*labels, "status"],
        multiprocess_mode="sum",
        registry=registry,
    )

    @app.before_request
    def start_clock() -> None:
        g.started = time.perf_counter()

    @app.after_request
    def count(response: Response) -> Response:
        route = request.url_rule.rule if request.url_rule else "unmatched"
        method = request.method if request.method in _METHODS else "other"
        requests.inc()
        durations.labels(route, method).observe((time.perf_counter() - g.started) * 1000)
        statuses.labels(route, method, response.status_code).inc()
        return response

    @app.get("/metrics")
    def metrics() -> Response:
        """Prometheus metrics."""
        served, _ = exporter.generate_metrics()
        return Response(served.encode() + generate_latest(_Indexer()), content_type="text/plain; version=0.0.4")
