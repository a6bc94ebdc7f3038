"""A webhook's two ends: a dispatcher, and a receiver on loopback."""

import asyncio
import json
import threading
from collections import defaultdict
from contextlib import closing, contextmanager

from werkzeug.wrappers import Response

from lumen_api.database_access import DatabaseAccess
from lumen_api.extensions import Extensions
from lumen_api.webhooks import dispatcher
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.store.coverage import progress
from lumen_etl.store.postgres.database import connect, open_database
from tests.support.feeds import in_thread
from tests.support.harness import wait_until

TRANSFERS = {"kind": "table", "table": "transfers"}


class Receiver:
    """A path is answered by `answers[path]`, or with 200."""

    def __init__(self):
        self.requests, self.answers, self.released = defaultdict(list), {}, threading.Event()

    def answer(self, request):
        name = request.path[1:]
        self.requests[name].append((dict(request.headers), request.get_data()))
        return self.answers.get(name, lambda _: Response())(request)

    def hang(self, _):
        self.released.wait(30)
        return Response(status=500)

    def bodies(self, name):
        """Once each, in the order that they were queued."""
        by_id = {int(headers["X-Lumenqraph-Delivery-Id"]): body for headers, body in list(self.requests[name])}
        return [json.loads(by_id[number]) for number in sorted(by_id)]

    def wait(self, name, count):
        wait_until(lambda: len(self.bodies(name)) >= count)
        return self.bodies(name)


def followed(site, tip):
    with connect(site.url) as connection:
        progress.record_following(connection, tip)
        progress.record_follower(connection, tip + 1)


@contextmanager
def dispatching(site, **options):
    settings = site.settings(**options)
    with (
        open_database(settings) as database,
        closing(DatabaseAccess.open(database, Extensions.load(load_plugins()))) as db,
        in_thread(lambda stop: asyncio.run(dispatcher.dispatch(settings, db, stop))),
    ):
        yield


def reached(client, hook, ledger):
    wait_until(lambda: client.request("GET", f"/webhooks/{hook['id']}")["next_ledger"] == ledger)
