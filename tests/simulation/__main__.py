"""python -m tests.simulation SEED [--rounds N] [--jobs N] [--sabotage NAME]

The full disk is a small tmpfs, which needs root and leaves no mount behind.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time

from lumen_etl.config.settings import Settings
from lumen_etl.runtime.concurrency import CORES
from lumen_etl.runtime.startup import tune_process
from tests.simulation.sabotage import SABOTAGES


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--rounds", type=int, default=1, help="with the seeds that follow")
    parser.add_argument("--jobs", type=int, default=CORES + 1, help="how many rounds run at once")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="break a guarantee on purpose")
    parser.add_argument("--own-mounts", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.rounds, options.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")
    if not options.own_mounts:
        if subprocess.run("unshare --mount true", shell=True, capture_output=True).returncode == 0:
            os.execvp("unshare", ["unshare", "--mount", *sys.orig_argv, "--own-mounts"])
        print("Without root, the disk is never full.", flush=True)
    for name in Settings.model_fields:
        os.environ.pop(name.upper(), None)
    tune_process()
    from tests.simulation.jobs import Tally, play_rounds

    context, started = multiprocessing.get_context("fork"), time.monotonic()
    tally = Tally(context.Value("q", 0), context.Value("q", 0))
    seeds = range(options.seed, options.seed + options.rounds)
    arguments = seeds, tally, options.own_mounts, options.sabotage
    jobs = [context.Process(target=play_rounds, args=arguments) for _ in seeds[: options.jobs]]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    print(f"{tally.agreed.value} of {len(seeds)} rounds agree, in {(time.monotonic() - started) / 60:.1f} minutes.")
    sys.exit(tally.agreed.value < len(seeds))


if __name__ == "__main__":
    main()
