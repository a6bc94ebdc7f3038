"""Implements `up`, which runs every service on a real network until it is stopped."""

from rich.filesize import decimal

from lumen_etl.chain.ranges import Span
from lumen_etl.cli.pipelines import find_sources
from lumen_etl.cli.services import lumen_command, require_free_ports, start_services
from lumen_etl.cli.supervisor import Service, Supervisor, log
from lumen_etl.config.settings import Settings
from lumen_etl.errors import LumenError
from lumen_etl.orchestration.command_instance import has_team_instance
from lumen_etl.pipeline import disk
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.pipeline.plugins.snapshots import require_folder
from lumen_etl.sources.archive.reader import archive_url
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.members import unexpanded
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import open_database

_LEDGERS_A_DAY = 15_000


def run_up(settings: Settings, *, with_snapshot: bool = False) -> None:
    require_free_ports(settings, with_dagster=not settings.dagster_home)
    if settings.plugins_dir:
        require_folder(settings.plugins_dir)
    settings = settings_to_follow(settings)
    if with_snapshot:
        url = archive_url(settings.history_archive_url, settings.chosen_network)
        settings = settings.model_copy(update={"history_archive_url": url})
    with open_database(settings), Supervisor(settings) as supervisor:
        start_services(settings, supervisor, with_dagster=needs_own_dagster(settings))
        if with_snapshot:
            _load_snapshot(supervisor)
        supervisor.run_until(lambda: False)


def needs_own_dagster(settings: Settings) -> bool:
    """Returns False if DAGSTER_HOME names a team's instance, which must not get a second daemon. Checks the ports."""
    with_dagster = not has_team_instance(settings)
    require_free_ports(settings, with_dagster=with_dagster)
    return with_dagster


def settings_to_follow(settings: Settings) -> Settings:
    """Returns the settings with the network and the RPC servers filled in, and logs the disk space that a day takes."""
    sources = find_sources(settings, live=True)
    sources.rpc_to_follow()  # This raises if there is no RPC server.
    log("lumen", f"Indexing {sources.network} takes about {decimal(_daily_bytes(sources, settings))} of disk a day")
    settings = settings.model_copy(update={"network": sources.network.passphrase})
    if not settings.rpc_url:  # The headers may hold a key, which the public servers must not be sent.
        settings = settings.model_copy(update={"rpc_url": sources.rpc_urls, "rpc_headers": {}})
    return settings


def _load_snapshot(supervisor: Supervisor) -> None:
    """Loads a snapshot beside the running services, which go on if that fails."""
    try:
        supervisor.run_once(Service("snapshot", lumen_command("snapshot", "--if-missing")))
    except LumenError as error:
        log("lumen", f"{error}. The rest keeps running, and `lumen-etl snapshot` tries again.")


def _daily_bytes(sources: Sources, settings: Settings) -> int:
    """Estimates the disk space that a day of ledgers takes, from the newest hundred."""
    health = sources.poll()
    recent = Span(max(health.oldest_ledger, health.latest_ledger - 100), health.latest_ledger)
    catalog = load_installation(settings.plugins_dir).catalog if settings.tables else None
    return (
        disk.estimate_bytes(sources, [Scope(recent, unexpanded(settings.selection))], settings, catalog)
        * _LEDGERS_A_DAY
        // recent.size
    )
