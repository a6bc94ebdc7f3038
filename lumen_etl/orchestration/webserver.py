"""Dagster's web server, answering only to its own host names, so that a web page cannot reach it by DNS rebinding."""

from typing import Any

from dagster_webserver.cli import main
from dagster_webserver.webserver import DagsterWebserver
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from lumen_etl.settings import load_settings

_dagsters_own = DagsterWebserver.build_middleware


def _guarded(server: Any) -> list[Middleware]:
    settings = load_settings()
    guard = Middleware(TrustedHostMiddleware, allowed_hosts=settings.trusted_hosts(settings.dagster_bind_addr))
    return [guard, *_dagsters_own(server)]


if __name__ == "__main__":
    DagsterWebserver.build_middleware = _guarded  # type: ignore[assignment]
    main()  # type: ignore[no-untyped-call]
