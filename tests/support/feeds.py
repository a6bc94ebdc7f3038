"""Chains whose every row is known, for the tests of the feed and its readers."""

import threading
from contextlib import contextmanager

from lumen_etl.chain.ranges import Span
from lumen_etl.client import Client
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import connect
from lumen_etl.testing import Chain, account, contract, transfer, write_lake
from lumen_plugins.transfers import transfers

A, B = contract("token a"), contract("token b")
HOLDERS = [account(f"holder {number}") for number in range(5)]
HUGE = 2**127 - 1
LAST = 79


def moves(first=2, last=LAST, changed=()):
    """Ledger, token, payer, payee and amount. Every seventh ledger is empty."""
    return [
        (ledger, (A, B)[index % 2], HOLDERS[(ledger + index) % 5], HOLDERS[ledger * 3 % 5], amount)
        for ledger in range(first, last + 1)
        for index in range(3 * bool(ledger % 7))
        for amount in [HUGE if ledger == 3 else ledger * 100 + index + 50 * (ledger in changed)]
    ]


def lake_of(folder, changed=(), **options):
    chain = Chain(**options)
    for ledger in range(2, LAST + 1):
        chain.close(*(transfer(*move[1:]) for move in moves(ledger, ledger, changed)))
    return write_lake(chain, folder)


def as_moves(rows):
    return [(r["ledger"], r["contract_id"], r["from_addr"], r["to_addr"], int(r["amount"])) for r in rows]


def lean(site):
    """Leaves the site only one plugin table, `transfers`, which makes each write far cheaper."""
    site.install(transfers)
    return site


def want(site, first, last):
    with connect(site.url) as connection:
        record_wanted(connection, Scope(Span(first, last)), with_state=True)


def client_of(api, token=None, **options):
    return Client(str(api.base_url), token, **{"retry_delay": 0.01} | options)


@contextmanager
def in_thread(work):
    """Gives `work` an event to stop on, and raises what it raises."""
    stop, errors = threading.Event(), []

    def run():
        try:
            work(stop)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield errors
    finally:
        stop.set()
        thread.join(30)
    assert not thread.is_alive()
    if errors:
        raise errors[0]
