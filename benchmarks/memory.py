"""A follower's memory over 20,000 simulated ledgers, with every plugin. Linux only.

python -m benchmarks.memory [--step LEDGERS]
"""

import argparse
import re
import time
from pathlib import Path

from benchmarks.common import new_home, show
from benchmarks.inputs import Encoded
from lumen_etl.store.postgres.database import scalar
from lumen_etl.testing import Chain, DevRpc, Transaction
from lumen_etl.testing.economy import simulated_transactions
from lumen_etl.testing.showcase import Showcase

LEDGERS, READINGS = 20_000, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=1, help="ledgers in each of the follower's writes")
    step = parser.parse_args().step
    chain, contracts = Chain(), Showcase()
    made = ([*simulated_transactions(ledger), *contracts.transactions(ledger)] for ledger in range(2, 502))
    scenes = [[Transaction(Encoded(tx.meta.to_xdr_bytes()), tx.failed) for tx in scene] for scene in made]
    for number in range(LEDGERS):
        chain.close(*scenes[number % len(scenes)])
    settings = {"start_ledger": chain.first, "max_catchup_ledgers": step, "partition_ledgers": 1000}
    with (
        new_home() as home,
        DevRpc(chain) as rpc,
        home.running("follow", "--rpc", rpc.url, **settings) as follower,
    ):
        while not rpc.calls["getLedgers"]:
            time.sleep(1)
        with home.connection() as connection:
            for done in range(LEDGERS // READINGS, LEDGERS + 1, LEDGERS // READINGS):
                while scalar(connection, "select coalesce(last_ledger, 0) from lumen.progress") <= done:
                    assert follower.poll() is None
                    time.sleep(0.5)
                resident = re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{follower.pid}/status").read_text())[0]
                show(f"after {done:,} ledgers", f"{int(resident) // 1024} MB")


if __name__ == "__main__":
    main()
