"""Starts and reloads the services of `up`, `dev` and `demo`: the follower, the API, the dispatcher and Dagster."""

import sys
from functools import partial

import httpx

from lumen_etl.cli.admin_key import first_admin_key
from lumen_etl.cli.code_location import CodeLocation
from lumen_etl.cli.ports import local_url, require_free
from lumen_etl.cli.supervisor import Service, Supervisor, log
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.net.tls import tls_context
from lumen_etl.orchestration.home import dagster_home
from lumen_etl.orchestration.servers import prepare_servers
from lumen_etl.pipeline.plugins.handover import Handover
from lumen_etl.pipeline.plugins.snapshots import take_snapshot


def lumen_command(*arguments: str) -> list[str]:
    """Returns the command line that runs `lumen-etl` with these arguments, in this Python installation."""
    return [sys.executable, "-P", "-m", "lumen_etl", *arguments]  # -P keeps the user's folder off sys.path.


def answers(url: str) -> bool:
    """Returns whether a GET of the URL gets a reply that is not a server error."""
    try:
        return httpx.get(url, timeout=2, trust_env=False, verify=tls_context()).status_code < 500
    except httpx.HTTPError:
        return False


def require_free_ports(settings: Settings, *, with_dagster: bool = True) -> None:
    require_free(settings.api_bind_addr, "the API", "API_BIND_ADDR")
    if with_dagster:
        require_free(settings.dagster_bind_addr, "the Dagster UI", "DAGSTER_BIND_ADDR")


class Services:
    """The follower, the API, the dispatcher and Dagster. They load the plugins that are published in `handover`."""

    def __init__(
        self, settings: Settings, supervisor: Supervisor, handover: Handover, *, follows: bool, with_dagster: bool
    ) -> None:
        """Starts nothing yet. `follows` and `with_dagster` say whether to run the follower and Dagster."""
        self._settings, self._supervisor, self.handover, self._follows = settings, supervisor, handover, follows
        self.follower = Service("follower", lumen_command("follow"), variables=handover.variables)
        self._dispatcher = Service("webhooks", lumen_command("dispatch"), variables=handover.variables)
        self._with_dagster = with_dagster
        self._code_location = CodeLocation(local_url(settings.dagster_bind_addr))

    def start(self) -> None:
        """Starts the services, and logs their URLs once they answer."""
        settings, supervisor = self._settings, self._supervisor
        if self._follows:
            supervisor.start(self.follower)
        supervisor.start(Service("api", lumen_command("serve"), variables=self.handover.variables))
        supervisor.start(self._dispatcher)
        if self._with_dagster:
            self._start_dagster()
        supervisor.run_until(lambda: answers(f"{local_url(settings.api_bind_addr)}/livez"))
        _log_addresses(settings, with_dagster=self._with_dagster)

    def _start_dagster(self) -> None:
        home, supervisor = dagster_home(self._settings), self._supervisor
        # Under `up`, Dagster loads the plugins from disk, since its reload is what tells the others to do so.
        variables = {"DAGSTER_HOME": str(home)} | (self.handover.variables if self.handover.is_for_dev else {})
        # Dagster lets a .env in its working folder override the environment, so it runs in its home folder.
        in_dagster_home = partial(Service, folder=home, variables=variables)
        dagster = prepare_servers(supervisor.folder)
        # Under `dev`, Dagster's reload must not take the CPU from the next save.
        priority = ["nice"] if self.handover.is_for_dev else []
        supervisor.start(in_dagster_home("code", [*priority, *dagster.code_server]))
        supervisor.run_until(dagster.code_socket.exists)
        supervisor.start(in_dagster_home("dagster", dagster.web_server))
        supervisor.start(in_dagster_home("daemon", dagster.daemon))
        supervisor.run_until(lambda: answers(f"{local_url(self._settings.dagster_bind_addr)}/server_info"))
        if not self.handover.is_for_dev:
            self._code_location.watch()
            supervisor.on_tick = self._follow_dagster_reload

    def reload(self) -> None:
        """Makes the services run the plugins that were last published. The API's workers notice those by themselves.

        The follower goes on from its saved position, so it misses no ledger.
        """
        self.follower.restart()
        self._dispatcher.restart()
        if self._with_dagster and self.handover.is_for_dev:
            self._code_location.reload_soon()

    def _follow_dagster_reload(self) -> None:
        """Loads the plugins from disk in the other services too, if Dagster has reloaded its definitions."""
        if self._code_location.was_reloaded.is_set():
            self._code_location.was_reloaded.clear()
            try:
                self.handover.publish(take_snapshot(self._settings.plugins_dir))
            except ConfigError as error:
                log("lumen", f"error: {error}")
            else:
                log("lumen", "Dagster has reloaded its definitions, so the follower and the API reload their plugins")
                self.reload()


def start_services(settings: Settings, supervisor: Supervisor, *, with_dagster: bool = True) -> None:
    """Starts the services with the plugins as they are now. Dagster's Reload definitions then reloads them all."""
    handover = Handover(supervisor.folder)
    handover.publish(take_snapshot(settings.plugins_dir))
    Services(settings, supervisor, handover, follows=True, with_dagster=with_dagster).start()


def _log_addresses(settings: Settings, *, with_dagster: bool) -> None:
    api, ui = local_url(settings.api_bind_addr), local_url(settings.dagster_bind_addr)
    log("lumen", f"Explorer    {api}/")
    if with_dagster:
        log("lumen", f"Dagster UI  {ui}/asset-groups")
    else:
        log("lumen", f"Dagster     yours, in {settings.dagster_home}; keep it running, since its sensor fills gaps")
    if key_file := first_admin_key(settings):
        log("lumen", f"Admin key   {key_file}")
    log("lumen", f"API         curl {api}/health")
    for contract in sorted(settings.contract_ids | settings.factory_ids)[:1]:
        log("lumen", f"            curl {api}/contracts/{contract}/events")
