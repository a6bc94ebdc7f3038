"""How long commands take when they have next to nothing to do.

python -m benchmarks.startup
"""

import statistics

import typer.main

from benchmarks.common import Home, new_home, show
from lumen_etl.cli.main import app
from lumen_etl.testing import Chain, write_lake
from lumen_etl.testing.economy import simulated_transactions


def timed(home: Home, *arguments: object, runs: int = 5) -> float:
    return statistics.median(home.time(*arguments, is_quiet=True)[0] for _ in range(runs))


def main() -> None:
    with new_home() as home:
        chain = Chain()
        chain.close(*simulated_transactions(2))
        backfill = "backfill", "--lake", write_lake(chain, home.folder / "lake"), "--from", 2, "--to", 2
        show("the first backfill, which makes the database", f"{timed(home, *backfill, runs=1):.2f} s")
        show("--help", f"{timed(home, '--help'):.2f} s")
        slowest = max(timed(home, name, "--help", runs=1) for name in typer.main.get_command(app).commands)
        show("the slowest COMMAND --help", f"{slowest:.2f} s")
        show("status, starting and stopping the private server", f"{timed(home, 'status'):.2f} s")
        with home.connection():
            quick = (
                ["status"],
                ["keys", "list"],
                ["sql", "select"],
                ["skip", "--from", 0, "--to", 1],
                ["plugins", "list"],
            )
            for command in (*quick, ["verify"], ["rebuild"], ["dump", "--out", "dumps"], backfill):
                show(
                    " ".join(map(str, command[:2])), f"{timed(home, *command, runs=5 if command in quick else 1):.2f} s"
                )


if __name__ == "__main__":
    main()
