"""Implements `devnet`, an RPC server whose ledgers are simulated or are replayed from a lake."""

import logging
import signal
import time
from contextlib import suppress
from pathlib import Path

from lumen_etl.cli.ports import require_free
from lumen_etl.errors import ConfigError
from lumen_etl.sources.archive import checkpoint_at_or_before
from lumen_etl.testing import Chain, DevRpc, LakeReplay, write_archive
from lumen_etl.testing.economy import simulated_transactions
from lumen_etl.testing.lakes import LakeWriter
from lumen_etl.testing.showcase import Showcase

_log = logging.getLogger(__name__)


def run_devnet(
    bind: str,
    lake: str | None,
    history: int,
    interval: float,
    retention: int,
    fault_rate: float,
    write_lake: str | None,
    archive_folder: str | None,
    genesis: int | None,
) -> None:
    """Serves the chain, and closes a ledger every `interval` seconds, until it is stopped. See `devnet --help`."""
    require_free(bind, "the dev network", "--bind")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start = time.time() - history * interval if genesis is None else genesis
    if lake and archive_folder:
        raise ConfigError("--write-archive needs a simulated chain, since a replayed lake lacks the earlier state")
    chain = Chain(genesis_time=int(start), interval=interval, archive=bool(archive_folder))
    ledgers = LakeReplay(lake, closed=history) if lake else chain
    writer = LakeWriter(Path(write_lake), ledgers.network) if write_lake else None

    showcase = Showcase()

    def close_ledger() -> None:
        if isinstance(ledgers, LakeReplay):
            ledgers.close()
            return
        sequence = ledgers.close(
            *simulated_transactions(ledgers.latest + 1), *showcase.transactions(ledgers.latest + 1)
        )
        if writer:
            writer.write(sequence, [ledgers.meta(sequence)])
        if archive_folder and checkpoint_at_or_before(sequence) == sequence:
            write_archive(ledgers, Path(archive_folder))

    with suppress(KeyboardInterrupt):
        # First close the ledgers whose time has passed since the genesis.
        while isinstance(ledgers, Chain) and ledgers.latest < max((time.time() - start) // interval + 1, 2):
            close_ledger()
        with DevRpc(ledgers, bind=bind, retention=retention, fault_rate=fault_rate) as rpc:
            rpc.functions |= {} if lake else showcase.functions
            _log.info("A simulated RPC server for %s is at %s, at ledger %d", ledgers.network, rpc.url, ledgers.latest)
            while True:
                time.sleep(interval - (time.time() - start) % interval)
                close_ledger()
