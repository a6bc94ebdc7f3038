"""Implements `demo`, which runs the services of `up` on a simulated chain, in a folder and database of its own."""

import fcntl
import shlex
import shutil
import time
from pathlib import Path

from lumen_etl.chain.networks import SIMULATED_PASSPHRASE
from lumen_etl.cli.ports import local_url, unused_address
from lumen_etl.cli.services import answers, lumen_command, require_free_ports, start_services
from lumen_etl.cli.supervisor import Service, Supervisor, log
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import open_database

_HISTORY, _BACKFILL_FROM, _PARTITION_LEDGERS, _RPC_RETENTION = 700, 400, 100, 150
_INTERVAL_SECS = 3
# The demo ignores the user's other settings, so that it cannot touch a real database or source.
_KEPT_SETTINGS = {
    "lumen_home",
    "api_bind_addr",
    "api_workers",
    "dagster_bind_addr",
    "min_free_disk_mb",
    "plugins_dir",
    "dump_url",
}
IGNORED_SETTINGS = Settings.model_fields.keys() - _KEPT_SETTINGS


def run_demo(settings: Settings) -> None:
    require_free_ports(settings)
    settings.lumen_home.mkdir(parents=True, exist_ok=True)
    with (settings.lumen_home / "demo.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"a demo is running in {settings.lumen_home} already") from None
        home, rpc = settings.lumen_home / "demo", unused_address()
        _recreate_home(home)
        simulated = {
            "lumen_home": home,
            "network": SIMULATED_PASSPHRASE,
            "rpc_url": (local_url(rpc),),
            "lake_url": str(home / "lake"),
            "partition_ledgers": _PARTITION_LEDGERS,
            "start_ledger": _HISTORY,
            "webhook_allow_private_targets": "loopback",
        }
        if settings.dump_url:
            # A dump folder belongs to one database, so each demo keeps out of the real one's files and the last demo's.
            subfolder = time.strftime("demo-%Y%m%d-%H%M%S")
            simulated["dump_url"] = f"{settings.dump_url.rstrip('/')}/{subfolder}"
            log("lumen", f"The demo's dumps go to the subfolder {subfolder} of DUMP_URL.")
        _run_services(settings.model_copy(update=simulated), rpc)


def _recreate_home(home: Path) -> None:
    """Empties the demo's folder, since each demo is a new chain. It refuses a folder that no demo made."""
    marker = home / "simulated"
    if marker.exists():
        Cluster(home).stop()
        shutil.rmtree(home)
    elif home.exists():
        raise ConfigError(f"{home} is in the way, and was not made by a demo; move it, or set LUMEN_HOME")
    home.mkdir()
    marker.touch()


def _run_services(settings: Settings, rpc: str) -> None:
    """Serves the simulated chain at the address `rpc`, backfills part of it, and runs the services until Ctrl-C."""
    from lumen_etl.testing.economy import USDC
    from lumen_etl.testing.showcase import COIN, PAIR

    devnet_options = {
        "--bind": rpc,
        "--write-lake": settings.lake_url,
        "--genesis": int(time.time()) - _HISTORY * _INTERVAL_SECS,
        "--interval": _INTERVAL_SECS,
        "--retention": _RPC_RETENTION,
    }
    log("lumen", "Starting the demo. Its chain is simulated: nothing in it is real.")
    with open_database(settings), Supervisor(settings) as supervisor:
        supervisor.start(
            Service("devnet", lumen_command("devnet", *(f"{name}={value}" for name, value in devnet_options.items())))
        )
        supervisor.run_until(lambda: answers(local_url(rpc)))
        supervisor.run_once(
            Service("backfill", lumen_command("backfill", f"--from={_BACKFILL_FROM}", f"--to={_HISTORY - 1}"))
        )
        start_services(settings, supervisor)
        api = local_url(settings.api_bind_addr)
        for path in (
            "/contracts",
            f"/contracts/{USDC}/transfers?limit=3",
            f"/contracts/{PAIR}/swaps?limit=3",
            f"/contracts/{COIN}/interface/history",
        ):
            log("lumen", f"            curl '{api}{path}'")
        log(
            "lumen",
            f"SQL         LUMEN_HOME={shlex.quote(str(settings.lumen_home))} {shlex.join(lumen_command('sql'))}",
        )
        log(
            "lumen",
            f"Ledgers below {_BACKFILL_FROM} are left for you to backfill in Dagster. Ctrl-C stops the demo.",
        )
        supervisor.run_until(lambda: False)
