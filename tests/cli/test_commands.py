import json
import random
import signal
import stat
import time

import psycopg
import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.cli.ports import unused_address
from lumen_etl.config.settings import Settings, load_settings
from lumen_etl.errors import ConfigError
from lumen_etl.pipeline import disk
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import Lock, connect
from lumen_etl.testing import DevRpc, write_lake
from lumen_etl.testing.economy import POOL, TOKEN, simulated_transactions
from tests.support import oracle
from tests.support.dagster_states import partitions_in_state
from tests.support.harness import simulated_chain, wait_until

BLOCKED = "select count(*) from pg_locks where not granted"
RUNS = "select status, count(*) from lumen_dagster.runs group by 1"


def green(site, asset):
    """Returns the first ledger of each partition that Dagster shows as materialized."""
    return partitions_in_state(site, asset, "MATERIALIZED")


def test_backfill_resumes_redoes_and_marks_only_whole_partitions(site, lake, chain):
    assert "rows, new" in site.command("backfill", "--lake", lake, "--from", 15, "--to", 45)
    assert green(site, "events") == green(site, "transfers") == [20]
    assert "27 ledgers" in site.command("backfill", "--from", "2027-01-15", "--to", 59, lake_url=lake)
    assert green(site, "transfers") == [0, 20, 40]
    assert "covered already" in site.command("backfill", "--lake", lake, "--from", 2, "--to", 59)
    assert "rows, identical" in site.command("backfill", "--lake", lake, "--from", 30, "--to", 33, "--force")
    assert site.rows("events") == oracle.of_chain(chain, last=59)
    assert site.query(RUNS) == [{"status": "SUCCESS", "count": 6}]
    status = json.loads(site.command("status", "--json"))
    assert status["tables"]["events"]["coverage"] == [
        {"contract_id": "*", "version": "1", "source": "lake", "ledgers": [[2, 59]]}
    ]


def test_kill_9_at_random_moments_and_the_same_command_again(site, new_site, tmp_path):
    """Ledgers of hundreds of events make writing, not Dagster's bookkeeping, what most kills interrupt."""
    chain = simulated_chain(0)

    busy = [tx for seed in range(30) for tx in simulated_transactions(seed)]
    for _ in range(78):
        chain.close(*busy)
    lake, rng, unbroken = write_lake(chain, tmp_path), random.Random(0), new_site()
    unbroken.load(lake, 2, 79)
    writing = (
        "select count(*) from pg_stat_activity where datname = current_database() and query ~ '^(create table|copy)'"
    )
    arguments = "backfill", "--lake", lake, "--from", 2, "--to", 79
    for _ in range(3):
        with site.background(*arguments) as process:
            wait_until(lambda: process.poll() is not None or site.value(writing), pause=0)
            time.sleep(rng.uniform(0, 0.25))
            process.kill()
        wait_until(lambda: not site.value(writing))
    site.command(*arguments)
    assert site.dump() == unbroken.dump()
    assert green(site, "transfers") == list(range(0, 80, 20))
    assert {row["status"] for row in site.query(RUNS)} == {"SUCCESS", "FAILURE"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_ends_a_backfill_cleanly_and_withdraws_it_unlike_sigterm(site, lake, stop):
    site.load(lake, 2, 3)
    blocker = psycopg.connect(site.url)
    blocker.execute("lock table lumen.summaries in exclusive mode")
    with blocker, site.background("backfill", "--lake", lake, "--from", 2, "--to", 99) as process:
        wait_until(lambda: site.value(BLOCKED))
        process.send_signal(stop)
        assert process.wait(30) == 130
        assert "Traceback" not in process.log()
    assert [row["status"] in ("FAILURE", "CANCELED") for row in site.query(RUNS)] == [True]
    assert site.table_status("events").gaps == Ranges([(4, 99)] if stop == signal.SIGTERM else [])


def test_a_writer_pauses_at_the_floor_and_resumes(tmp_path, monkeypatch, caplog):
    readings = iter([0, 0, 2 << 20])
    monkeypatch.setattr(disk, "free_bytes", lambda folder: next(readings))
    disk.wait_for_room(tmp_path, 1)
    assert [message.split(":")[0] for message in caplog.messages] == ["Paused", "Resumed"]


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--from", 9, "--to", 3], {}, "check the order"),
        (["--from", 2, "--to", 9999], {}, "it holds ledgers 2-99"),
        (["--from", "02/01/2027", "--to", 9], {}, "year first"),
        (["--from", 2, "--to", 9, "--contract", TOKEN[:-1]], {}, "not a contract address"),
        (["--from", 2, "--to", 9, "--lake", "absent"], {}, "not a folder"),
        (["--from", 2, "--to", 9], {"database_url": "postgres ql://me:hunter2@"}, "DATABASE_URL is malformed"),
    ],
)
def test_bad_input(site, lake, arguments, variables, message):
    output = site.command("backfill", *arguments, status=1, lake_url=lake, **variables)
    assert message in output
    assert "hunter2" not in output


def test_a_gap_is_reported_everywhere_until_it_is_skipped(site, chain):
    with DevRpc(chain, retention=60) as rpc:
        output = site.command("backfill", "--rpc", f"{rpc.url}/SECRETKEY", "--from", 30, "--to", 59, status=1)
    assert "lumen-etl skip --from 30 --to 39" in output
    assert site.rows("events") == oracle.of_chain(chain, first=40, last=59)
    assert "gaps     30-39" in site.command("status")
    failed = site.query(
        "select distinct partition from lumen_dagster.asset_check_executions where execution_status = 'FAILED'"
    )
    assert failed == [{"partition": "0000000020-0000000039"}]
    assert "SECRETKEY" not in output + str(site.query("select event from lumen_dagster.event_logs")) + str(
        site.query("select run_body from lumen_dagster.runs")
    )
    with site.api() as api:
        assert api.get("/health").json()["gaps"] == [{"from_ledger": 30, "to_ledger": 39}]
        assert 'lumenqraph_gap_ledgers{table="events"} 10.0' in api.get("/metrics").text
        assert "Gave up on ledgers 30-39" in site.command("skip", "--from", 0, "--to", 50)
        assert api.get("/health").json()["gap_ledgers"] == 0
    assert "skipped  30-39" in site.command("status")


def test_follow_mirrors_prunes_and_starts_over_after_a_reset(site):
    chain, reborn = simulated_chain(64), simulated_chain(10, genesis_time=1_900_000_000)
    with DevRpc(chain) as rpc:
        with site.background("follow", "--rpc", rpc.url, start_ledger=2, retention_ledgers=40) as follower:
            wait_until(lambda: "at the tip" in follower.log() and green(site, "transfers") == [20, 40])
            chain.close_empty(15)
            wait_until(lambda: green(site, "transfers") == green(site, "nft_owners") == [40, 60])  # 20 is pruned.
            checked = "select count(distinct asset_key) from lumen_dagster.asset_check_executions where partition ~ %s"
            wait_until(lambda: site.value(checked, "60") == site.value(checked, "40") > 3)
            assert site.rows("events") == oracle.of_chain(chain, first=40)
            assert "stop it first" in site.command("reset", "--yes", status=1)
            rpc.replace_chain(reborn)
            assert follower.wait(30) == 3
            assert "lumen-etl reset --yes" in follower.log()
        site.command("reset", "--yes")
        assert not site.query("select * from lumen_dagster.dynamic_partitions")
        with site.background("follow", "--rpc", rpc.url, start_ledger=2) as follower:
            wait_until(lambda: "at the tip" in follower.log())
        assert follower.returncode == 0
    assert site.rows("events") == oracle.of_chain(reborn)
    assert site.value("select sum(event_count) from lumen.contracts") == len(site.rows("events"))


def test_the_demo_deletes_no_folder_that_it_did_not_make(site):
    precious = site.options["lumen_home"] / "demo" / "notes.txt"
    precious.parent.mkdir(parents=True)
    precious.touch()
    addresses = {"api_bind_addr": unused_address(), "dagster_bind_addr": unused_address()}
    assert "not made by a demo" in site.command("demo", status=1, **addresses)
    assert precious.exists()


def test_a_busy_port_is_explained(site, chain):
    with DevRpc(chain) as rpc:
        busy = rpc.url.removeprefix("http://")
        output = site.command("up", "--rpc", rpc.url, status=1, api_bind_addr=unused_address(), dagster_bind_addr=busy)
    assert f"the Dagster UI cannot listen on {busy}" in output
    assert "DAGSTER_BIND_ADDR" in output


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_env_files_as_people_save_them(tmp_path, monkeypatch, encoding, newline):
    lines = f'contract_ids = "{TOKEN.lower()} , {POOL},"\nOTHER=1\n'
    lines += "export NETWORK=Testnet  \nRPC_METHOD= Ledgers # all\nLAKE_URL=\nSTATE_INDEXING=YES\n"
    (tmp_path / ".env").write_text(lines, encoding=encoding, newline=newline)
    monkeypatch.chdir(tmp_path)
    settings = load_settings()
    assert (settings.contract_ids, settings.chosen_network.name, settings.rpc_method) == (
        {TOKEN, POOL},
        "testnet",
        "ledgers",
    )
    assert (settings.lake_url, settings.state_indexing) == (None, True)
    assert Settings(_env_file=None, **settings.as_environment()).model_dump() == settings.model_dump()
    monkeypatch.setenv("CONTRACT_IDS", "")
    assert not load_settings().contract_ids


def test_an_env_file_that_is_not_utf8(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("NETWORK=testnet\n", encoding="utf-16")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="save it again as UTF-8"):
        load_settings()


def test_the_private_server_in_a_closed_folder_with_spaces(site, lake):
    closed = site.folder / "closed folder"
    closed.mkdir(mode=0o700)
    site.options |= {"database_url": "", "lumen_home": closed / "my $home"}
    cluster = Cluster(site.options["lumen_home"])
    assert "check the order" in site.command("backfill", "--lake", lake, "--from", 9, "--to", 2, status=1)
    assert not (cluster.folder / "data/postmaster.pid").exists()  # The server was still starting when that failed.
    site.command("backfill", "--lake", lake, "--from", 2, "--to", 9)
    assert not (cluster.folder / "data/postmaster.pid").exists()
    assert "transfer" in site.command("sql", "select kind from transfers")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (closed, cluster.folder)] == [0o700, 0o700]
    with site.background("sql", "--url") as holder:
        wait_until(lambda: "this one stays until Ctrl-C" in holder.log())
        url = holder.log().splitlines()[0]
        assert site.command("sql", "--url") == f"{url}\n"  # It exits, since the first keeps the server running.
        assert holder.poll() is None
        assert "No ledger is indexed" in site.command(
            "status", "--network", "testnet"
        )  # Another network, another database.
        with psycopg.connect(url) as connection:
            assert connection.execute("select max(ledger) from events").fetchone() == (9,)
        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(url, password="guess")
        holder.kill()
    site.command("status")  # Adopts the server that the killed command left, and stops it.
    assert not (cluster.folder / "data/postmaster.pid").exists()


def test_the_url_of_an_external_database_is_printed_at_once(site):
    assert site.command("sql", "--url") == f"{site.url}\n"


def test_two_commands_can_report_the_same_partitions_at_once(site, lake):
    site.command(*(nothing_new := ("backfill", "--lake", lake, "--from", 2, "--to", 3)))
    site.load(lake, 4, 59)
    with connect(site.url) as connection, connection.transaction():
        connection.execute("lock lumen_dagster.event_logs in share mode")
        processes = [site.start(*nothing_new) for _ in range(2)]
        wait_until(lambda: site.value(BLOCKED) >= 2)
    assert [process.wait(120) for process in processes] == [0, 0]
    assert green(site, "transfers") == [0, 20, 40]


def test_a_backfill_outlasts_the_retiring_of_its_partitions(site, lake):
    with connect(site.url) as connection:
        connection.execute("select pg_advisory_lock(%s, 0)", [Lock.SEGMENT.value])
        process = site.start("backfill", "--lake", lake, "--from", 2, "--to", 39)
        wait_until(lambda: site.value(BLOCKED))
        connection.execute("delete from lumen_dagster.dynamic_partitions where partition ~ '39'")
    assert process.wait(120) == 0, process.log()
    assert green(site, "transfers") == [0, 20]
