"""python -m tests.simulation SEED [--rounds N] [--sabotage NAME]

The full disk is a small tmpfs, which needs root and leaves no mount behind.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from lumen_etl.config.settings import Settings
from lumen_etl.store.postgres.cluster import Cluster
from tests.simulation.sabotage import SABOTAGES


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--rounds", type=int, default=1, help="with the seeds that follow")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="break a guarantee on purpose")
    parser.add_argument("--own-mounts", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if (
        not options.own_mounts
        and subprocess.run("unshare --mount true", shell=True, capture_output=True).returncode == 0
    ):
        os.execvp("unshare", ["unshare", "--mount", *sys.orig_argv, "--own-mounts"])
    from tests.simulation.rounds import play

    for name in Settings.model_fields:
        os.environ.pop(name.upper(), None)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    failures = 0
    with ExitStack() as stack:
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lumen-disk-")))
        if options.own_mounts:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
        else:
            print("Without root, the disk is never full.")
        cluster = Cluster(disk, shared_buffers="32MB", max_wal_size="64MB", min_wal_size="32MB")
        stack.enter_context(cluster.running())
        for seed in range(options.seed, options.seed + options.rounds):
            folder, started = Path(tempfile.mkdtemp(prefix=f"lumen-seed-{seed}-")), time.monotonic()
            try:
                scenario, wrong, endings = play(
                    seed, cluster, folder, small_disk=options.own_mounts and disk, sabotage=options.sabotage
                )
                problem = wrong and f"not as in a clean run: {', '.join(wrong)}"
            except AssertionError as error:
                problem = error
            if problem:
                failures += 1
                print(f"Seed {seed} FAILED, {problem}. Logs: {folder}. Again: python -m tests.simulation {seed}")
            else:
                ended = sum(count for (_, status), count in endings.items() if status)
                took = f"in {time.monotonic() - started:.0f} s"
                print(f"Seed {seed} ({scenario}) agrees, {took}; {ended} processes died of faults")
                shutil.rmtree(folder)
            sys.stdout.flush()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
