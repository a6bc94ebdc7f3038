"""The command lines of the three Dagster processes that `up` supervises."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from lumen_etl.orchestration.internals import DAEMON_MODULE
from lumen_etl.orchestration.names import DEFINITIONS_MODULE, LOCATION


class DagsterServers(NamedTuple):
    code_server: list[str]
    code_socket: Path
    """Exists once the code server is listening. The other two are started after that."""
    web_server: list[str]
    daemon: list[str]


def prepare_servers(folder: Path) -> DagsterServers:
    """Writes a workspace file to a private folder, and returns the commands that use it."""
    socket, workspace = folder / "code", folder / "workspace.yaml"
    location = {"grpc_server": {"socket": str(socket), "location_name": LOCATION}}
    workspace.write_text(json.dumps({"load_from": [location]}))
    python, quiet = [sys.executable, "-m"], ["--log-level", "warning"]
    # Unlike `dagster api grpc`, this server loads the code again when the UI's Reload definitions is clicked.
    code_server = ["dagster", "code-server", "start", "--socket", str(socket), "-m", DEFINITIONS_MODULE]
    return DagsterServers(
        code_server=[*python, *code_server, "--location-name", LOCATION, *quiet],
        code_socket=socket,
        web_server=[*python, "lumen_etl.orchestration.webserver", str(workspace)],
        daemon=[*python, DAEMON_MODULE, "run", "-w", str(workspace), *quiet],
    )
