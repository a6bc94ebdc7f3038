"""Serves Dagster's UI behind a check that keeps other sites' pages from calling it.

Dagster has no login, so a page in the operator's browser could otherwise launch runs, by DNS rebinding or by a request
across origins. `up` runs this module with the path of a workspace file.
"""

import logging
import sys
from pathlib import Path

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lumen_etl.config.settings import Settings, host_and_port
from lumen_etl.net.hosts import REFUSAL, allowed_host_pattern, is_foreign_page
from lumen_etl.orchestration import internals
from lumen_etl.orchestration.process import process_settings
from lumen_etl.orchestration.storage import open_instance


def refuse_other_sites(app: ASGIApp, settings: Settings) -> ASGIApp:
    """Wraps an application so that it answers 400 to an unknown Host header, and to calls from other origins."""
    hosts = allowed_host_pattern(settings, settings.dagster_bind_addr)

    def reason_to_refuse(scope: Scope, headers: Headers) -> str | None:
        if not hosts.fullmatch(headers.get("host", "")):
            return REFUSAL
        # Dagster executes a GraphQL mutation even if it comes in a GET.
        can_change_state = scope.get("method") != "GET" or scope["path"].rstrip("/").endswith("/graphql")
        if can_change_state and is_foreign_page(headers.get, settings):
            return "pages of another origin may not call this server"
        return None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        reason = scope["type"] != "lifespan" and reason_to_refuse(scope, Headers(scope=scope))
        await (PlainTextResponse(reason, 400) if reason else app)(scope, receive, send)

    return guarded


def serve(settings: Settings, workspace_file: Path) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    host, port = host_and_port(settings.dagster_bind_addr)
    with open_instance(settings) as instance, internals.web_application(instance, workspace_file) as app:
        uvicorn.run(refuse_other_sites(app, settings), host=host, port=port, log_level="warning", lifespan="off")


if __name__ == "__main__":
    serve(process_settings(), Path(sys.argv[1]))
