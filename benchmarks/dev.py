"""Times `dev`, from saving a plugin to the API serving its new rows.

python -m benchmarks.dev LAKE [--larger LAKE]      (the second lake has ten times as many ledgers, or more)
"""

import argparse
import statistics
import time
from pathlib import Path

import httpx

from benchmarks.common import new_home, show
from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.sources.lake import Lake

SAVES, MAX_WAIT_SECS = 5, 600
PLUGIN = """\
import polars as pl

from lumen_etl.plugin import Address, Amount, Text, hookimpl, latest, table, topic, value


@table(events="transfer", columns=[Address("sender"), Amount("amount"), Text("{column}")], indexes=["sender"])
def moves(events):
    return events.select("event_id", sender=topic(1).address(), amount=value().i128(), {column}=pl.lit("{text}"))


@hookimpl
def register_tables():
    return [moves, latest("last_moves", of=moves, key=["contract_id", "sender"])]
"""


def time_save(api: httpx.Client, file: Path, column: str) -> tuple[float, float]:
    """Saves a plugin whose rows all change, and returns the seconds until the newest and the oldest row are served."""
    text, seconds = str(time.time_ns()), []
    started = time.perf_counter()
    file.write_text(PLUGIN.format(column=column, text=text))
    for order in ("desc", "asc"):
        while True:
            rows = api.get("/tables/moves", params={"limit": 1, "order": order}).raise_for_status().json()["data"]
            if rows and rows[0].get(column) == text:
                break
            if time.perf_counter() - started > MAX_WAIT_SECS:
                raise TimeoutError("the new rows were never served")
            time.sleep(0.02)
        seconds.append(time.perf_counter() - started)
    return seconds[0], seconds[1]


def measure(lake: Path, pause_secs: float) -> None:
    span = Lake(str(lake)).extent()
    assert span
    with new_home() as home:
        home.time("backfill", "--lake", lake, "--from", span.first, "--to", span.last)
        (folder := home.folder / "plugins").mkdir()
        (file := folder / "moves.py").write_text(PLUGIN.format(column="note", text=""))
        address, ui = unused_address(), unused_address()
        with (
            home.running("dev", "--lake", lake, plugins_dir=folder, api_bind_addr=address, dagster_bind_addr=ui) as dev,
            httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as api,
        ):
            while not (answers(f"http://{address}/livez") and answers(f"http://{ui}/server_info")):
                assert dev.poll() is None, "dev has ended"
                time.sleep(0.2)
            # The last case saves while the services are still reloading after the save before.
            cases = {
                "an edit": (["note"] * SAVES, pause_secs),
                "a renamed column": ([f"note_{number}" for number in range(SAVES)], pause_secs),
                "edits 1 s apart": (["note"] * SAVES, 1),
            }
            for name, (columns, pause) in cases.items():
                timings = []
                for column in columns:
                    time.sleep(pause)
                    timings.append(time_save(api, file, column))
                newest, oldest = zip(*timings, strict=True)
                show(
                    f"{span.size:,} ledgers, {name}",
                    f"new rows in {statistics.median(newest):.2f} s (worst {max(newest):.2f} s); "
                    f"all history in {statistics.median(oldest):.2f} s",
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--larger", type=Path, help="a second lake, to show that a longer history delays nothing")
    parser.add_argument("--pause", type=float, default=8, help="seconds between saves")
    arguments = parser.parse_args()
    for lake in filter(None, (arguments.lake, arguments.larger)):
        measure(lake.resolve(), arguments.pause)


if __name__ == "__main__":
    main()
