"""Implements `dev`, which runs the services of `up` and applies each save of a plugin to them."""

from contextlib import closing

from lumen_etl.cli.commands.up import needs_own_dagster, settings_to_follow
from lumen_etl.cli.dev.session import Session
from lumen_etl.cli.pipelines import find_sources
from lumen_etl.cli.services import Services, require_free_ports
from lumen_etl.cli.supervisor import Supervisor, log
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.plugins.handover import Handover
from lumen_etl.pipeline.plugins.snapshots import require_folder
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.postgres.database import Database, Lock, open_database


def run_dev(settings: Settings, *, follow: bool | None, timeout_secs: float) -> None:
    """`follow` says whether to run the follower, and None leaves that to the settings and the database."""
    require_free_ports(settings, with_dagster=not settings.dagster_home)
    if settings.plugins_dir:
        require_folder(settings.plugins_dir)
    network = find_sources(settings).network
    # Each worker builds its application again after a save, so one is quickest.
    settings = settings.model_copy(update={"network": network.passphrase, "api_workers": settings.api_workers or 1})
    with open_database(settings) as database:
        if follow is None:
            follow = _follows_by_default(settings, database)
        if follow:
            settings = settings_to_follow(settings)
        else:
            log("dev", "Working on the stored ledgers. To index new ones too, give --rpc or --follow.")
        with database.connect() as lock_connection, Supervisor(settings) as supervisor:
            # This lock tells `status` that a changed plugin is for this process to apply.
            lock_connection.execute("select pg_advisory_lock_shared(%s, 0)", [Lock.DEV.value])
            handover, with_dagster = Handover(supervisor.folder, timeout_secs), needs_own_dagster(settings)
            services = Services(settings, supervisor, handover, follows=follow, with_dagster=with_dagster)
            with closing(Session(settings, database, services)) as session:
                supervisor.on_tick = session.tick
                supervisor.run_until(lambda: session.has_published)
                services.start()
                supervisor.run_until(lambda: False)


def _follows_by_default(settings: Settings, database: Database) -> bool:
    """Returns True if an RPC server is given, or if there is a public one and the database is not a mere backfill."""
    with database.connect() as connection:
        progress = read_progress(connection)
    is_only_backfill = progress.last_ledger is not None and progress.follower_next is None
    return bool(settings.rpc_url or (not is_only_backfill and Sources(settings, live=True).rpc_urls))
