import json
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from pathlib import Path
from threading import Lock

import dagster as dg
import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from werkzeug.wrappers import Response

import lumen_etl
from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ChainError, ConfigError, MissingLedgerError, SourceError
from lumen_etl.orchestration.extracts import build_extract
from lumen_etl.orchestration.names import NO_PREFIX
from lumen_etl.orchestration.partitions import key_of
from lumen_etl.pipeline.export import extracts, part_merging, row_groups
from lumen_etl.pipeline.export.extract_tables import TableWriter
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.extract.reader import Extract
from lumen_etl.sources.lake import Lake
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.testing import Chain, DevRpc, contract, event, instance, mint, write_lake
from lumen_etl.testing.economy import TOKEN, USERS, XLM, simulated_transactions
from lumen_etl.testing.showcase import DEPLOYED_AT, Showcase
from lumen_plugins.protocols import soroswap
from tests.plugins.test_amms import ANNOUNCEMENTS
from tests.support.extracts import assert_same_inputs, contracts_in, extract, served, stored
from tests.support.feeds import lean
from tests.support.harness import http_server, simulated_chain, wait_until

FIRST, LAST = 520, 559
RARE = contract("rare")


@pytest.fixture(autouse=True, scope="module")
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extracts, "PART_LEDGERS", 20)
        patch.setattr(row_groups, "_HOMES_PER_GROUP", 1)
        patch.setattr(row_groups, "MIN_GROUP_ROWS", 8)
        yield


@pytest.fixture(scope="module")
def chain():
    chain, contracts = Chain(FIRST), Showcase()
    for ledger in range(FIRST, LAST + 1):
        rare = [instance(RARE, b"\1" * 32, created=True), mint(RARE, USERS[0], 7)] * (ledger == FIRST + 25)
        topics, announcement = ANNOUNCEMENTS[soroswap.FACTORY]
        rare += [event(soroswap.FACTORY, topics, announcement(contract("pair")))] * (ledger == FIRST + 3)
        chain.close(
            *contracts.transactions(DEPLOYED_AT if ledger == FIRST else ledger), *simulated_transactions(ledger), *rare
        )
    return chain


@pytest.fixture(scope="module")
def lake(chain, tmp_path_factory):
    return write_lake(chain, tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="module")
def whole(lake, tmp_path_factory, small_parts):
    return extract(lake, tmp_path_factory.mktemp("extract"), FIRST, LAST)


def read(source, table, first=FIRST, last=LAST, **options):
    return pl.concat(batch[table] for batch in lumen_etl.read(source, first, last, tables=table, **options))


def queried(folder, table, columns="count(*)", clauses=""):
    return duckdb.execute(
        f"select {columns} from read_parquet(?) {clauses}", [f"{folder}/{table}/*.parquet"]
    ).fetchall()


def test_any_filter_and_range_gives_what_the_lake_gives(lake, whole):
    rng, contracts = random.Random(1), contracts_in(whole)
    assert_same_inputs(lake, whole, Span(FIRST, LAST), [])
    for chosen in [*([one] for one in contracts), rng.sample(contracts, 3), [contract("absent")]]:
        assert_same_inputs(lake, whole, Span(FIRST + rng.choice([0, 0, 9]), LAST - rng.randrange(9)), chosen)


def test_the_commands_extend_an_extract_and_the_other_sources_fill_its_holes(site, new_site, chain, lake):
    assert "--out or EXTRACT_OUT_URL" in site.command("extract", "--lake", lake, status=1)
    run = partial(site.command, "extract", "--lake", lake, "--out", "out", database_url="postgresql:///?host=/nowhere")
    assert "with --from" in run(status=1)
    assert f"holds ledgers {FIRST}-{FIRST + 9}; 10 were written" in run("--from", FIRST, "--to", FIRST + 9)
    run("--from", FIRST + 20, "--to", FIRST + 29)
    backfill = "backfill", "--extract", "out", "--from", FIRST, "--to"
    assert f"ledgers {LAST} are not in the extract" in site.command(*backfill, LAST, status=1)
    site.command(*backfill, LAST, "--lake", lake)
    expected = new_site()
    expected.load(lake, FIRST, LAST)
    assert stored(site) == stored(expected)
    from_extract = "select ledgers::text from lumen.coverage where table_name = 'events' and source = 'extract'"
    assert site.value(from_extract) == f"{{[{FIRST},{FIRST + 10}),[{FIRST + 20},{FIRST + 30})}}"
    assert "were not compared with the chain" in site.command("verify", "--extract", "out")
    assert f"holds ledgers {FIRST}-{LAST}; 20 were written" in run()
    assert "were not compared" not in expected.command("verify", "--extract", site.folder / "out")


def test_a_filtered_follower_catches_up_from_an_extract_over_http(site, new_site, chain, lake):
    folder = extract(lake, site.folder / "extract", FIRST, LAST - 5)
    options = {"start_ledger": FIRST, "contract_ids": TOKEN, "rpc_method": "ledgers", "poll_interval_secs": 0.1}
    with (
        served(folder) as (url, _),
        DevRpc(chain, retention=10) as rpc,
        site.background("follow", "--rpc", rpc.url, "--extract", url, **options),
    ):
        wait_until(lambda: (site.value("select follower_next from lumen.progress") or 0) > LAST)
    expected = new_site()
    expected.load(lake, FIRST, LAST, contracts=[TOKEN])
    for table in ("events", "transfers", "transactions", "calls", "balance_changes"):
        assert site.rows(table) == expected.rows(table)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_rare_contract_fetches_only_its_row_groups(lake, whole, ranges):
    with served(whole, ranges=ranges) as (url, requests):
        assert read(url, "transfers", contracts=RARE)["amount"].to_list() == [7]
    events = {path: size for path, size in requests if path.startswith("events/")}
    assert len(events) == 1, "the part that has nothing of it is not opened"
    assert list(Extract(str(whole)).code_changes(Span(FIRST + 21, FIRST + 26)))[-1].contracts >= {RARE}
    if ranges:
        (path,) = events
        assert sum(size for name, size in requests if name == path) < (whole / path).stat().st_size / 2


def test_short_reads_of_one_part_fetch_its_files_once(whole):
    with served(whole) as (url, requests):
        source = Extract(url)
        batches = [batch for span in Span(FIRST, LAST).split(5) for batch in source.read(Scope(span))]
    assert [header.sequence for batch in batches for header in batch.headers] == list(range(FIRST, LAST + 1))
    assert [(sum(len(batch.frames["events"]) for batch in batches),)] == queried(whole, "events")
    assert len([path for path, _ in requests if path.startswith("events/")]) == 2


def test_a_sparse_load_stores_few_headers_and_verifies(site, lake, whole):
    site.load(None, FIRST, LAST, contracts=[RARE], extract_url=str(whole))
    headers = "select array_agg(sequence - %s order by sequence) from lumen.ledgers"
    assert {0, 19, 20, 25, 39} <= set(site.value(headers, FIRST))
    assert len(site.value(headers, FIRST)) < 10
    assert [row["ledger"] for row in site.rows("ledgers")] == [FIRST + 25]
    segments = "select distinct split_part(relname, '$', 2)::int from pg_class where relispartition and relkind = 'r'"
    assert site.query(f"{segments} and relname !~ '^lifetime'") == [{"split_part": FIRST + 20}]
    site.command("verify", "--lake", lake)
    site.load(lake, FIRST, LAST)
    assert site.value(headers, FIRST) == [row["ledger"] - FIRST for row in site.rows("ledgers")] == list(range(40))


def test_a_filter_that_is_written_ledger_by_ledger_keeps_only_the_headers_that_it_needs(site, lake):
    with site.pipeline(lake_url=str(lake)) as pipeline:
        for ledger in range(FIRST + 22, FIRST + 30):
            site.run(pipeline, ledger, ledger, [RARE])
    assert site.value("select array_agg(sequence - %s order by sequence) from lumen.ledgers", FIRST) == [22, 25, 29]


def test_damage_anywhere_is_named_or_not_read(lake, whole, tmp_path):
    folder, rng, scope = shutil.copytree(whole, tmp_path / "copy"), random.Random(2), Scope(Span(FIRST, LAST))

    def batches(contracts):
        return list(Extract(str(folder)).read(Scope(scope.span, frozenset(contracts))))

    expected, noticed = batches([RARE])[0].frames, 0
    for path in sorted(path for path in folder.rglob("[!.]*") if path.is_file()):
        content = path.read_bytes()
        if path.suffix == ".parquet" and (f"{FIRST}-" in path.name or pl.read_parquet(path).is_empty()):
            continue
        at = rng.randrange(len(content))
        for damaged in (content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :], content[:at], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises((SourceError, ConfigError), match=re.escape(path.name)):
                batches([])
            try:
                frames = batches([RARE])[0].frames
            except (SourceError, ConfigError):
                noticed += path.parent.name == "events"
            else:
                assert all(frames[name].equals(expected[name]) for name in expected)
        path.write_bytes(content)
    assert noticed >= 2


def test_a_stopped_run_resumes_and_leaves_no_stray_rows(lake, whole, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(extracts.ExtractWriter, "publish", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            extract(lake, tmp_path, FIRST + 3, LAST)
    assert not Extract(str(tmp_path)).ledgers
    with pytest.raises(MissingLedgerError):
        extract(lake, tmp_path, FIRST + 30, LAST + 1)
    assert Extract(str(tmp_path)).ledgers == Ranges([(FIRST + 30, LAST)])
    extract(lake, tmp_path, FIRST, LAST)
    assert queried(tmp_path, "events") == queried(whole, "events")


def test_writers_of_overlapping_ranges_share_a_folder(lake, whole, tmp_path):
    spans = (FIRST, FIRST + 25), (FIRST + 7, LAST), (FIRST + 22, LAST - 3), (FIRST, LAST)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda span: extract(lake, tmp_path, *span), spans))
    assert queried(tmp_path, "events") == queried(whole, "events")
    assert_same_inputs(lake, tmp_path, Span(FIRST, LAST), [])


def test_frequent_updates_leave_few_files_and_a_reader_follows_the_merges(lake, whole, tmp_path):
    settings = Settings(_env_file=None, lake_url=str(lake))
    sources, catalog, most_files = Sources(settings), load_catalog(), 0
    for span in Span(FIRST, LAST).split(2):
        writer = extracts.ExtractWriter(str(tmp_path), sources)
        writer.keep_tables(["transfers", "balances"])
        writer.extend(span)
        TableWriter(writer, catalog, Constants(sources.network, settings)).update(span)
        most_files = max(most_files, *(len(list((tmp_path / name).iterdir())) for name in ("events", "transfers")))
        if span.first == FIRST + 4:
            early_reader = Extract(str(tmp_path))
    assert most_files == 1 + part_merging.MAX_SHORT_PARTS
    assert [len(list((tmp_path / name).iterdir())) for name in ("events", "index", "transfers")] == [2, 2, 2]
    assert queried(tmp_path, "transfers") == [(len(read(lake, "transfers")),)]
    assert queried(tmp_path, "balances") == [(read(lake, "balance_changes").n_unique(["contract_id", "holder"]),)]
    for contracts in ([], [RARE]):
        assert_same_inputs(lake, tmp_path, Span(FIRST, LAST), contracts)
    (batch,) = early_reader.read(Scope(Span(FIRST + 1, FIRST + 5)))
    assert [(len(batch.frames["events"]),)] == queried(
        whole, "events", clauses=f"where ledger - {FIRST} between 1 and 5"
    )


def test_writers_share_a_bucket_through_conditional_writes(lake, monkeypatch):
    objects, lock, refusals = {}, Lock(), []

    def bucket(request):
        with lock:
            if "list-type" in request.args:
                return Response("<ListBucketResult></ListBucketResult>")
            if request.method == "PUT":
                tag = f'"{hash(objects[request.path])}"' if request.path in objects else None
                is_first_update = "if-match" in request.headers and not refusals
                if is_first_update or (request.path.endswith(".json") and request.headers.get("if-match") != tag):
                    refusals.append(request.path)
                    return Response(status=412)
                objects[request.path] = request.get_data()
            if (body := objects.get(request.path)) is None:
                return Response(status=404)
            headers = {"ETag": f'"{hash(body)}"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
            if request.method == "PUT":
                return Response(headers=headers)
            return Response(body, headers=headers).make_conditional(request, True, len(body))

    with http_server(bucket) as url, ThreadPoolExecutor(2) as pool:
        for name, value in {"ENDPOINT": url, "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "s", "REGION": "r"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        list(pool.map(lambda span: extract(lake, "s3://bucket/out", *span), [(FIRST, FIRST + 19), (FIRST + 20, LAST)]))
        assert_same_inputs(lake, "s3://bucket/out", Span(FIRST, LAST), [XLM])
    assert refusals


def test_another_chain_or_format_is_refused(lake, tmp_path):
    folder = extract(lake, tmp_path / "extract", FIRST, FIRST + 4)
    other = write_lake(simulated_chain(10, first=FIRST, genesis_time=1), tmp_path / "other")
    with pytest.raises(ChainError, match=f"ledger {FIRST + 5} does not follow"):
        extract(other, folder, FIRST, FIRST + 9)
    assert queried(folder, "ledgers") == [(5,)]
    (part,) = json.loads((folder / "extract.json").read_text())["manifest"]["parts"]
    assert (part["hash"], part["source"]) == (Lake(str(lake)).header(FIRST + 4).hash.hex(), "lake")
    with pytest.raises(ChainError, match="not mainnet"):
        Extract(str(folder), Network.named("mainnet"))
    with pytest.raises(ConfigError, match="is not an extract"):
        Extract(str(lake))


def test_read_gives_the_tables_of_the_database_from_any_source(site, chain, lake, whole):
    site.load(lake, FIRST, LAST)
    for table in ("events", "transactions", "transfers", "swaps"):
        rows = read(whole, table)
        assert_frame_equal(rows, read(lake, table))
        plain = [name for name, kind in rows.schema.items() if kind == pl.Int128 or name.endswith(("_id", "hash"))]
        assert rows[plain].rows() == [tuple(map(row.get, plain)) for row in site.rows(table)] != []
    with DevRpc(chain) as rpc:
        assert_frame_equal(read(rpc.url, "balances", rpc=True), read(lake, "balances"))
    assert {"events", "calls", "transfers"} < next(lumen_etl.read(whole, FIRST, FIRST)).keys()
    with pytest.raises(ConfigError, match="there is no table swap;"):
        lumen_etl.read(whole, FIRST, LAST, tables=["swap"])
    with pytest.raises(ConfigError, match="not a contract address"):
        lumen_etl.read(whole, FIRST, LAST, contracts=["C"])
    with pytest.raises(ConfigError, match="as text, not as bytes"):
        lumen_etl.read(whole, FIRST, LAST, wasm=[bytes(32)])
    with pytest.raises(MissingLedgerError, match="not in the extract"):
        read(whole, "events", last=LAST + 1)


def test_the_package_stays_light_and_the_example_runs(whole):
    light = "import sys, lumen_etl; assert not {'polars', 'numpy', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", light], check=True)
    example = Path(__file__).parents[2] / "examples/busiest_tokens.py"
    printed = subprocess.check_output([sys.executable, example, whole, str(FIRST), str(LAST)], text=True)
    assert read(whole, "transfers")["contract_id"].mode()[0] in printed


def test_plugin_tables_follow_the_extract_and_equal_the_databases(site, lake):
    run = partial(site.command, "extract", "--lake", lake, "--out", "out")
    assert "there is no table swap;" in run("--from", FIRST, "--table", "swap", status=1)
    tables = "transfers", "swaps", "tokens", "pools", "balances"
    run("--from", FIRST + 25, *(word for name in tables for word in ("--table", name)))
    for table in ("transfers", "tokens"):  # Files that were deleted are built again.
        shutil.rmtree(site.folder / "out" / table)
    assert f"balances: holds ledgers {FIRST}-{LAST}" in run("--from", FIRST)
    site.load(lake, FIRST, LAST)
    site.command("dump", "--out", "dumps")
    for table, columns in {
        "transfers": "event_id, tx_hash, amount",
        "swaps": "event_id, sell_amount",
        "tokens": "contract_id, symbol, decimals",
        "pools": "pool, ledger",
        "balances": "contract_id, holder, amount",
    }.items():
        expected = {tuple(row.values()) for row in site.query(f"select {columns} from {table}")}
        for folder, named in (("out", columns), ("dumps", columns.replace("amount", "amount_number"))):
            rows = queried(site.folder / folder, table, named)
            assert (set(rows), len(rows)) == (expected, len(expected)) != (set(), 0)
    # Another setting is another version of the table, whose files must not mix with the old ones.
    run(balance_key_symbol="Other")
    site.load(lake, FIRST, LAST, balance_key_symbol="Other")
    for table in ("balance_changes", "balances"):
        assert queried(site.folder / "out", table) == [(site.value(f"select count(*) from {table}"),)]


def test_amounts_sort_and_sum_exactly(site):
    amounts, chain = [10**38 - 1, 9, 2**127 - 1, 0, 10, 2**64 + 1], Chain()
    chain.close(*(mint(RARE, USERS[0], amount) for amount in amounts))
    lake = write_lake(chain, site.folder / "lake")
    site.command("extract", "--lake", lake, "--from", 2, "--out", "out", "--table", "transfers")
    lean(site).load(lake, 2, 2)
    site.command("dump", "transfers", "--out", "dumps")
    for folder, number, text in (("out", "amount", "amount_text"), ("dumps", "amount_number", "amount")):
        fitting = [(Decimal(amount),) for amount in sorted(amounts)[:-1]]
        assert queried(site.folder / folder, "transfers", number, f"order by {number}") == [*fitting, (None,)]
        exact = f"sum(coalesce({text}, {number}::text)::bignum)::text"
        assert queried(site.folder / folder, "transfers", exact) == [(str(sum(amounts)),)]
        frame = pl.read_parquet(site.folder / folder / "transfers")
        assert frame.filter(pl.col(number) < 2**65)[number].sum() == 2**64 + 20
        assert frame.select(pl.coalesce(pl.col(number, text).cast(pl.Int128))).to_series().to_list() == amounts
    assert read(site.folder / "out", "transfers", 2, 2)["amount"].to_list() == amounts


def test_the_asset(site, lake):
    out = str(site.folder / "out")
    with site.pipeline(lake_url=str(lake), extract_out_url=out) as pipeline, dg.DagsterInstance.ephemeral() as instance:
        instance.add_dynamic_partitions(NO_PREFIX.partitions, keys := [key_of(FIRST + n, 20) for n in (20, 60)])
        resources = {NO_PREFIX.pipeline_resource: pipeline}
        run = partial(dg.materialize, [build_extract(NO_PREFIX)], instance=instance, resources=resources)
        assert run(partition_key=keys[0], run_config={"ops": {"extract": {"config": {"tables": ["swaps"]}}}}).success
        with pytest.raises(dg.Failure, match="the source does not have ledgers"):
            run(partition_key=keys[1])
    (held,) = Extract(out).ledgers
    assert held == tuple(map(int, keys[0].split("-")))
    assert queried(out, "swaps") == [(len(read(lake, "swaps", *held)),)]
