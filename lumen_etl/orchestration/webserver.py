"""Dagster's web server, answering only to its own host names, so that a web page cannot reach it by DNS rebinding."""

from typing import Any

from dagster_webserver.cli import main
from dagster_webserver.webserver import DagsterWebserver
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lumen_etl.hosts import REFUSAL, own_hosts
from lumen_etl.settings import load_settings

_dagsters_own = DagsterWebserver.build_middleware


def _guard(app: ASGIApp) -> ASGIApp:
    settings = load_settings()
    hosts = own_hosts(settings, settings.dagster_bind_addr)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_refused = scope["type"] != "lifespan" and not hosts.fullmatch(Headers(scope=scope).get("host", ""))
        await (PlainTextResponse(REFUSAL, 400) if is_refused else app)(scope, receive, send)

    return guarded


def _with_guard(server: Any) -> list[Middleware]:
    return [Middleware(_guard), *_dagsters_own(server)]


if __name__ == "__main__":
    DagsterWebserver.build_middleware = _with_guard  # type: ignore[assignment]
    main()  # type: ignore[no-untyped-call]
