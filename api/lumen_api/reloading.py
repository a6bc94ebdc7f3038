"""Replaces a worker's Flask application when `up` or `dev` publishes new plugin code, without dropping a request."""

import logging
import threading
import time
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from lumen_api.app import create_app
from lumen_etl.config.settings import Settings
from lumen_etl.errors import LumenError
from lumen_etl.pipeline.plugins.handover import Handover
from lumen_etl.pipeline.plugins.snapshots import activate
from lumen_etl.store.postgres.database import Database

_log = logging.getLogger(__name__)

_CHECK_SECS = 0.1


class ReloadingApp:
    """A WSGI application that passes each request to the application of the newest plugins.

    Requests and streams that have begun stay with the application that they began on. All the applications share the
    worker's connections, rate limits and metrics.
    """

    def __init__(self, settings: Settings, database: Database, handover: Handover) -> None:
        self._settings, self._database, self._handover = settings, database, handover
        self._lock = threading.Lock()
        self._next_check_at = 0.0
        self._loaded_id = handover.published_id()
        self._app = create_app(settings, database)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not self._handover.is_for_dev:
            # Under `up`, a request pays for no system call, and does not wait while another one reloads.
            if (now := time.monotonic()) >= self._next_check_at:
                self._next_check_at = now + _CHECK_SECS
                self._reload_if_changed(wait=False)
            return self._app(environ, start_response)
        with self._handover.serving_request():
            self._reload_if_changed(wait=True)
            app = self._app
            # The feed runs no plugin's route, and its long polls would delay every save.
            if not environ["PATH_INFO"].startswith("/v1/"):
                return app(environ, start_response)
        return app(environ, start_response)

    def _reload_if_changed(self, *, wait: bool) -> None:
        """Builds a new application if there is new code. `wait` says whether to wait for a thread that is doing so."""
        if not self._lock.acquire(blocking=wait):
            return
        try:
            if (published_id := self._handover.published_id()) != self._loaded_id:
                self._loaded_id = published_id
                activate(self._handover.published())
                self._app = create_app(self._settings, self._database, previous=self._app)
        except LumenError as error:
            _log.error("The API keeps its earlier plugins: %s", error)
        except Exception:
            _log.exception("The API keeps its earlier plugins, because the new ones failed")
        finally:
            self._lock.release()
