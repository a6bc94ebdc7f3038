"""The command lines of the three Dagster processes that `up` supervises."""

import json
from pathlib import Path
from typing import NamedTuple

from lumen_etl.orchestration.internals import DAEMON_MODULE
from lumen_etl.orchestration.names import DEFINITIONS_MODULE, LOCATION
from lumen_etl.runtime.startup import module_command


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
    quiet = ["--log-level", "warning"]
    # Unlike `dagster api grpc`, this server loads the code again when the UI's Reload definitions is clicked.
    code_server = ["code-server", "start", "--socket", str(socket), "-m", DEFINITIONS_MODULE]
    return DagsterServers(
        code_server=module_command("dagster", *code_server, "--location-name", LOCATION, *quiet),
        code_socket=socket,
        web_server=module_command("lumen_etl.orchestration.webserver", str(workspace)),
        daemon=module_command(DAEMON_MODULE, "run", "-w", str(workspace), *quiet),
    )
