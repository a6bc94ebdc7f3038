"""Times everyday SQL on the views, after a backfill of a lake on a server with stock settings.

python -m benchmarks.analyst LAKE [--against CHECKOUT]
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common import show, stock_home
from lumen_etl.chain.ranges import Span
from lumen_etl.sources.lake import Lake
from lumen_etl.store.postgres.database import Connection, connect

_ROUNDS = 9
# They use only what version 0.3.0 had too. Each has one right answer, so that the versions can be compared.
_QUERIES = {
    "A contract's newest events": """select event_id, event_name, decoded_topics, decoded_value from events
        where contract_id = %(token)s order by ledger desc, position desc limit 100""",
    "Ten ledgers' events, in whole": """select event_id, tx_hash, topics, value, decoded_topics, decoded_value
        from events where ledger between %(ledger)s and %(ledger)s + 9 order by ledger, position""",
    "Events by name": "select event_name, count(*) from events group by 1 order by 1",
    "A contract's events with an address in a topic": """select count(*) from events
        where contract_id = %(token)s and decoded_topics ->> 1 = %(account)s""",
    "An account's transfers": """select event_id, contract_id, amount from transfers
        where from_addr = %(account)s or to_addr = %(account)s order by ledger desc, position desc limit 100""",
    "A token's volume by hour": """select date_trunc('hour', ledger_closed_at), count(*), sum(amount) from transfers
        where contract_id = %(token)s group by 1 order by 1""",
    "The top receivers of XLM": """select to_addr, sum(amount) from transfers where asset = 'native'
        group by 1 order by 2 desc, 1 limit 10""",
    "The busiest tokens in ten minutes": """select contract_id, symbol, count(*) from transfers
        left join tokens using (contract_id) where transfers.ledger_closed_at between %(time)s and %(time)s + '10 min'
        group by 1, 2 order by 3 desc, 1 limit 10""",
    "Swaps by pool": "select contract_id, count(*), sum(sell_amount) from swaps group by 1 order by 1",
    "A token's transfers joined to their events": """select event_name, count(*) from transfers
        join events using (ledger, position) where transfers.contract_id = %(token)s
        and ledger between %(ledger)s and %(ledger)s + 99 group by 1 order by 1""",
}


def _parameters(connection: Connection, span: Span) -> dict[str, Any]:
    """Returns the middle ledger and its time, the token with the most senders after XLM, and one of those senders."""
    ledger = (span.first + span.last) // 2
    ((token, account, closed_at),) = connection.execute(
        """select contract_id, min(from_addr), min(ledger_closed_at) from transfers
           where asset <> 'native' and ledger between %s and %s group by 1 order by count(distinct from_addr) desc, 1
           limit 1""",
        [ledger, ledger + 20],
    )
    return {"ledger": ledger, "token": token, "account": account, "time": closed_at}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--against", type=Path, help="also time a database that this checkout of another version made")
    options = parser.parse_args()
    lake = options.lake.resolve()
    span = Lake(str(lake)).extent()
    assert span
    with ExitStack() as stack:
        connections = []
        for checkout in (None, options.against) if options.against else (None,):
            home = stack.enter_context(stock_home(checkout))
            home.time("backfill", "--lake", lake, "--from", span.first, "--to", span.last)
            connections.append(stack.enter_context(connect(home.variables["DATABASE_URL"])))
            connections[-1].execute("vacuum analyze")  # Autovacuum would otherwise do this during the timings.
            connections[-1].execute("checkpoint")
        parameters = _parameters(connections[0], span)
        for name, query in _QUERIES.items():
            times: list[list[float]] = [[] for _ in connections]
            answers = []
            for _ in range(_ROUNDS):
                for connection, taken in zip(connections, times, strict=True):
                    started = time.perf_counter()
                    cursor = connection.execute(query, parameters, prepare=False)
                    taken.append(time.perf_counter() - started)
                    answers.append(cursor.fetchall())
            if not answers[0] or any(answer != answers[0] for answer in answers):
                raise SystemExit(f"{name}: the answers are empty, or differ")
            show(name, " against ".join(f"{1000 * median(taken):.1f} ms" for taken in times))


if __name__ == "__main__":
    main()
