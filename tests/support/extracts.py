"""Makes, serves and compares extracts."""

from contextlib import contextmanager

import polars as pl
from polars.testing import assert_frame_equal
from werkzeug.wrappers import Response

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.batch import Batch, in_batches
from lumen_etl.pipeline.export.extracts import ExtractWriter
from lumen_etl.pipeline.raw_inputs import RAW_INPUTS
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.extract.reader import Extract
from lumen_etl.sources.lake import Lake
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.schema.tables import RAW_TABLES
from tests.support.harness import http_server


def extract(lake, out, first, last):
    ExtractWriter(str(out), Sources(Settings(_env_file=None, lake_url=str(lake)))).extend(Span(first, last))
    return out


def contracts_in(folder):
    """Every contract that a transaction of the extract called or touched."""
    return pl.read_parquet(folder / "transactions")["contracts"].explode().drop_nulls().unique().sort().to_list()


@contextmanager
def served(folder, *, ranges=True):
    """The folder's URL, and the path and size of each reply so far."""
    requests = []

    def answer(request):
        if not (path := folder / request.path[1:]).is_file():
            return Response(status=404)
        response = Response(content := path.read_bytes()).make_conditional(request, ranges, len(content))
        requests.append((request.path[1:], response.content_length))
        return response

    with http_server(answer) as url:
        yield url, requests


def assert_same_inputs(lake, url, span, contracts):
    scope = Scope(span, frozenset(contracts))
    expected, found = (
        [Batch.of(group, scope.contracts) for group in in_batches(source.read(scope))]
        for source in (Lake(str(lake)), Extract(str(url)))
    )
    for field in ("headers", "wasms"):
        assert [x for batch in found for x in getattr(batch, field)] == [
            x for batch in expected for x in getattr(batch, field)
        ]
    for name in RAW_INPUTS:
        frames = (pl.concat(batch.frame(name) for batch in batches) for batches in (found, expected))
        assert_frame_equal(*frames, check_column_order=False)


def stored(site):
    """All that a site holds, with the digests of its hidden raw tables, and its interfaces and headers."""
    raw = "select * from lumen.summaries where table_name = any(%s) order by 1, 2, 3"
    return site.dump() | {
        "raw summaries": site.query(raw, [spec.name for spec in RAW_TABLES]),
        "specs": site.query("select wasm_hash from lumen.specs order by 1"),
        "headers": site.query("select * from lumen.ledgers where sequence in (select ledger from events) order by 2"),
    }
