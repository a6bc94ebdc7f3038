"""Dagster's web server, closed to other sites' pages, by DNS rebinding or by a request across origins."""

from typing import Any

from dagster_webserver.cli import main
from dagster_webserver.webserver import DagsterWebserver
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lumen_etl.config.settings import load_settings
from lumen_etl.net.hosts import REFUSAL, is_foreign_page, own_hosts

_dagsters_own = DagsterWebserver.build_middleware


def _guard(app: ASGIApp) -> ASGIApp:
    settings = load_settings()
    hosts = own_hosts(settings, settings.dagster_bind_addr)

    def refusal_of(scope: Scope, headers: Headers) -> str | None:
        if not hosts.fullmatch(headers.get("host", "")):
            return REFUSAL
        # Dagster runs a mutation even from a GET.
        can_act = scope.get("method") != "GET" or scope["path"].rstrip("/").endswith("/graphql")
        is_refused = can_act and is_foreign_page(headers.get, settings)
        return "pages of another origin may not call this server" if is_refused else None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = scope["type"] != "lifespan" and refusal_of(scope, Headers(scope=scope))
        await (PlainTextResponse(refusal, 400) if refusal else app)(scope, receive, send)

    return guarded


def _with_guard(server: Any) -> list[Middleware]:
    return [Middleware(_guard), *_dagsters_own(server)]


if __name__ == "__main__":
    DagsterWebserver.build_middleware = _with_guard  # type: ignore[assignment]
    main()  # type: ignore[no-untyped-call]
