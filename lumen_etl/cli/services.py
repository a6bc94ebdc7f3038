"""Starts the services that `up` and `demo` run: the follower, the API, the webhook dispatcher and Dagster."""

import sys
from functools import partial

import httpx

from lumen_etl.cli.admin_key import first_admin_key
from lumen_etl.cli.ports import local_url, require_free
from lumen_etl.cli.supervisor import Service, Supervisor, log
from lumen_etl.config.settings import Settings
from lumen_etl.orchestration.home import dagster_home
from lumen_etl.orchestration.servers import prepare_servers


def own_command(*arguments: str) -> list[str]:
    """Returns the command line that runs `lumen-etl` with these arguments, in this Python installation."""
    return [sys.executable, "-P", "-m", "lumen_etl", *arguments]  # -P keeps the user's folder off sys.path.


def answers(url: str) -> bool:
    """Returns whether a GET of the URL gets a reply that is not a server error."""
    try:
        return httpx.get(url, timeout=2, trust_env=False).status_code < 500
    except httpx.HTTPError:
        return False


def require_free_ports(settings: Settings, *, with_dagster: bool = True) -> None:
    require_free(settings.api_bind_addr, "the API", "API_BIND_ADDR")
    if with_dagster:
        require_free(settings.dagster_bind_addr, "the Dagster UI", "DAGSTER_BIND_ADDR")


def start_services(settings: Settings, supervisor: Supervisor, *, with_dagster: bool = True) -> None:
    """Starts the follower, the API, the dispatcher and Dagster, and logs their URLs once they answer."""
    api, ui = local_url(settings.api_bind_addr), local_url(settings.dagster_bind_addr)
    supervisor.start(Service("follower", own_command("follow")))
    supervisor.start(Service("api", own_command("serve")))
    supervisor.start(Service("webhooks", own_command("dispatch")))
    if with_dagster:
        _start_dagster(settings, supervisor)
        supervisor.run_until(lambda: answers(f"{ui}/server_info"))
    supervisor.run_until(lambda: answers(f"{api}/livez"))
    log("lumen", f"Explorer    {api}/")
    if with_dagster:
        log("lumen", f"Dagster UI  {ui}/asset-groups")
    else:
        log("lumen", f"Dagster     yours, in {settings.dagster_home}; keep it running, since its sensor fills gaps")
    if key_file := first_admin_key(settings):
        log("lumen", f"Admin key   {key_file}")
    log("lumen", f"API         curl {api}/health")
    for contract in sorted(settings.contract_ids)[:1]:
        log("lumen", f"            curl {api}/contracts/{contract}/events")


def _start_dagster(settings: Settings, supervisor: Supervisor) -> None:
    home = dagster_home(settings)
    # Dagster lets a .env in its working folder override the environment, so it runs in its home folder.
    in_dagster_home = partial(Service, folder=home, variables={"DAGSTER_HOME": str(home)})
    dagster = prepare_servers(supervisor.folder)
    supervisor.start(in_dagster_home("code", dagster.code_server))
    supervisor.run_until(dagster.code_socket.exists)
    supervisor.start(in_dagster_home("dagster", dagster.web_server))
    supervisor.start(in_dagster_home("daemon", dagster.daemon))
