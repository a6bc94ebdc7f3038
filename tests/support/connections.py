"""Lets a run of queries share a connection, since opening one costs more than most of the tests' queries do.

No connection is kept for longer, because one would stop its database from being copied, and some tests count them.
"""

import select
import threading
from contextlib import contextmanager

from lumen_etl.store.postgres.database import connect


class _Kept(threading.local):
    by_url = None
    """This thread's open connections. It is None outside `reusing_connections`."""


_kept = _Kept()


@contextmanager
def reusing_connections():
    outer, _kept.by_url = _kept.by_url, {}
    try:
        yield
    finally:
        for connection in _kept.by_url.values():
            connection.close()
        _kept.by_url = outer


@contextmanager
def borrowed_connection(url):
    """Yields the connection that this thread keeps to the URL, or else one that is closed afterwards."""
    if _kept.by_url is None:
        with connect(url) as connection:
            yield connection
        return
    if (connection := _kept.by_url.get(url)) and not connection.closed and _was_terminated(connection):
        connection.close()
    if not connection or connection.closed:
        connection = _kept.by_url[url] = connect(url)
    yield connection


def _was_terminated(connection):
    """Returns whether the server has sent anything to an idle connection, which it does only to end it."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
