"""The yardstick of `benchmarks.api`: the API's query for a page of events, and its rows as JSON objects.

It has no keys, limits, validation, metrics, coverage or enrichment, and knows nothing of partitions.
"""

import os

import msgspec
from flask import Flask, Response
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from lumen_api.queries.events import COLUMNS

app = Flask(__name__)
_OPTIONS = "-c jit=off -c enable_seqscan=off -c enable_bitmapscan=off -c max_parallel_workers_per_gather=0"
_SESSION = {"autocommit": True, "options": _OPTIONS, "row_factory": dict_row}
_pool = ConnectionPool(os.environ["DATABASE_URL"], kwargs=_SESSION, open=True)
_QUERY = f"""select ledger, position, {COLUMNS} from lumen_rows.events
             where (contract_id, ledger) between (%(id)s, 0) and (%(id)s, 2147483647)
             order by contract_id desc, ledger desc, position desc limit 51"""


@app.get("/contracts/<contract_id>/events")
def events(contract_id: str) -> Response:
    with _pool.connection() as connection:
        rows = connection.execute(_QUERY, {"id": contract_id}, binary=True).fetchall()
    return Response(msgspec.json.encode({"data": rows[:50]}), content_type="application/json")
