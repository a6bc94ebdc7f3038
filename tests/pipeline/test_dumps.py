import hashlib
import json
from datetime import UTC, datetime
from functools import partial
from unittest.mock import Mock

import dagster as dg
import duckdb
import polars as pl
import pytest
from werkzeug.wrappers import Response

from lumen_etl.client import HoleError, IntegrityError, SqliteSink, UsageError
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration.dumps import build_dumps
from lumen_etl.orchestration.names import NO_PREFIX
from lumen_etl.orchestration.partitions import key_of
from lumen_etl.pipeline.export import parquet
from lumen_etl.pipeline.export.dumps import dump_table
from lumen_etl.plugin import Amount, Boolean, Bytes, Float, Integer, Json, Text, Timestamp, table
from lumen_etl.store.postgres.database import connect, open_database
from lumen_etl.store.retention.pruning import erase, prune
from lumen_etl.store.schema.removal import drop_tables
from tests.client.test_client import CHANGED, Store, keep
from tests.support.feeds import HOLDERS, LAST, A, B, as_moves, client_of, lean, moves
from tests.support.harness import http_server


def dump(site, name="transfers", url=None):
    settings = site.settings(dump_url=url or str(site.folder / "dumps"))
    with open_database(settings) as database:
        return dump_table(database, settings, name)


def manifest(site, name="transfers"):
    return json.loads((site.folder / f"dumps/{name}.manifest.json").read_text())["manifest"]


def on_disk(site):
    return as_moves(pl.read_parquet(site.folder / "dumps/transfers").to_dicts())


def replayed(client, site, **options):
    rows = []
    client.replay(
        site.folder / "dumps", lambda batch: rows.extend(batch.rows), **{"table": "transfers", "tail": False} | options
    )
    return rows


def test_the_command_and_other_readers(site, moves_lake):
    lean(site).load(moves_lake, 2, 30)
    site.load(moves_lake, 50, LAST)
    assert "--out or DUMP_URL" in site.command("dump", status=1)
    printed = site.command("dump", "--out", "dumps")
    assert "transfers: holds ledgers 2-30, 50-79, 153 rows written; ledgers 31-49 are not asked for" in printed
    assert on_disk(site) == moves(2, 30) + moves(50)
    site.load(moves_lake, 31, 49)
    assert dump(site).rows_written == len(moves(31, 49))
    assert dump(site).rows_written == 0
    query = "select ledger, contract_id, from_addr, to_addr, amount::hugeint from read_parquet(?) order by event_id"
    assert (
        duckdb.execute(query, [str(site.folder / "dumps/transfers/*.parquet")]).fetchall() == on_disk(site) == moves()
    )
    listed = manifest(site)
    assert (listed["coverage"], listed["schema_version"]) == ({"from_ledger": 2, "to_ledger": LAST}, "1")
    assert listed["network"] == site.value("select network_passphrase from lumen.identity")
    with site.api() as api, client_of(api) as client:
        assert client.page(listed["end_cursor"], table="transfers").rows == []
        for file in listed["files"]:
            content, own = (
                (site.folder / "dumps" / file["path"]).read_bytes(),
                moves(file["from_ledger"], file["to_ledger"]),
            )
            assert (file["rows"], file["bytes"], file["sha256"]) == (
                len(own),
                len(content),
                hashlib.sha256(content).hexdigest(),
            )
            between = client.page(file["from_cursor"], table="transfers", to_ledger=file["to_ledger"])
            assert (as_moves(between.rows), between.next_cursor) == (own, file["to_cursor"])


def test_every_kind_of_column_is_as_the_feed_has_it(site, moves_lake):
    kinds = [
        Amount("big"),
        Text("labels"),
        Integer("n"),
        Float("x"),
        Boolean("ok"),
        Timestamp("at"),
        Json("j"),
        Bytes("b"),
    ]

    @table(columns=kinds, key="big")
    def sundry(events):
        values = {"big": [str(2**256 - 1), "9", "-10"], "labels": ["", "\u2028é", None], "n": [2**63 - 1, 0, None]}
        values |= {"x": [0.1 + 0.2, -1e300, None], "ok": [True, False, None], "j": ['{"a": [1]}', "0", None]}
        values |= {"at": [datetime(2026, 1, 1, 1, 1, 1, 5, UTC), None, None], "b": [b"\0", b"", None]}
        return events.select("event_id").join(pl.DataFrame(values), how="cross")

    site.install(sundry)
    site.load(moves_lake, 2, 4)
    with site.api() as api, client_of(api) as client:
        for name in ("sundry", "events"):
            dump(site, name)
            fed = list(client.walk(table=name))
            left_out = ("cursor", "enriched", "created_at", "paging_token")
            expected = [{key: value for key, value in row.items() if key not in left_out} for row in fed]
            assert replayed(client, site, table=name) == expected
            assert replayed(client, site, table=name, cursor=fed[4]["cursor"]) == expected[5:]


def test_replay_has_no_gap_or_repeat_at_any_seam(site, moves_lake, monkeypatch):
    monkeypatch.setattr(parquet, "_ROWS_PER_GROUP", 10)
    monkeypatch.setattr(parquet, "_GROUPS_PER_FILE", 2)
    lean(site).load(moves_lake, 5, 50)
    dump(site)
    site.load(moves_lake, 51, LAST)
    with site.api() as api, client_of(api) as client:
        fed = list(client.walk(table="transfers"))
        for index in (0, 1, 2, 23, 24, len(moves(5, 50)) - 1, len(moves(5, 50)) + 5):
            assert as_moves(replayed(client, site, cursor=fed[index]["cursor"])) == moves(5)[index + 1 :]
        assert as_moves(replayed(client, site, from_ledger=9, to_ledger=25)) == moves(9, 25)
        with pytest.raises(HoleError):
            replayed(client, site, from_ledger=2)

        files, mine = [], {"to_addr": HOLDERS[0]}
        live = replayed(client, site, cursor=fed[25]["cursor"], on_file=files.append, where=mine)
        assert as_moves(live) == [move for move in moves(51) if move[3] == HOLDERS[0]]
        assert files[0].start == fed[25]["cursor"]
        assert files[0].arrow.num_rows > files[0].trim().num_rows
        assert as_moves(row for file in files for row in file.trim().to_pylist()) == moves(5, 50)[26:]
        with pytest.raises(UsageError, match="only the live part"):
            replayed(client, site, where=mine)

        with connect(site.url) as connection:
            prune(connection, 40, 20)
        dump(site)
        assert as_moves(replayed(client, site)) == moves(5)


def test_a_rewind_withdraws_the_files_it_touches(site, new_site, moves_lake, changed_lake):
    lean(site).load(moves_lake, 2, LAST)
    dump(site)
    store, before = Store(SqliteSink, site), manifest(site)["files"]
    with site.api() as api, client_of(api) as client:
        replay = partial(client.replay, site.folder / "dumps", keep, table="transfers", tail=False)
        replay(sink=store.sink())
        site.load(changed_lake, 2, LAST, force=True)
        assert as_moves(replayed(client, site)) == moves(changed=CHANGED)
        assert dump(site).rows_written == len(moves(20, 59))
        assert [old["sha256"] == new["sha256"] for old, new in zip(before, manifest(site)["files"], strict=True)] == [
            True,
            False,
            False,
            True,
        ]
        replay(sink=store.sink())
        assert store.moves == on_disk(site) == moves(changed=CHANGED)

        other = lean(new_site())
        other.load(moves_lake, 2, 5)
        with pytest.raises(ConfigError, match="another database"):
            dump(other, url=str(site.folder / "dumps"))
        with connect(site.url) as connection:
            erase(connection)
        site.load(moves_lake, 8, 9)
        assert as_moves(replayed(client, site)) == moves(8, 9)
        dump(site)
        assert on_disk(site) == moves(8, 9)


def test_forged_files_and_manifests(fed):
    site, client = fed[0], client_of(fed[1])
    dump(site)
    path, file = site.folder / "dumps/transfers.manifest.json", manifest(site)["files"][0]
    pl.read_parquet(target := site.folder / "dumps" / file["path"]).with_columns(amount=pl.lit("1")).write_parquet(
        target
    )
    with pytest.raises(IntegrityError, match="does not have the hash"):
        replayed(client, site)
    path.write_text(path.read_text().replace(file["sha256"], hashlib.sha256(target.read_bytes()).hexdigest()))
    with pytest.raises(IntegrityError, match="signature is wrong"):
        replayed(client, site)
    path.write_text(json.dumps({"manifest": manifest(site)}))
    with pytest.raises(IntegrityError, match="not signed"):
        replayed(client, site)
    assert replayed(client, site, verify=False)[0]["amount"] == 1
    with pytest.raises(ConfigError, match="has been altered"):
        dump(site)


def test_earlier_history_joins_the_dump(site, moves_lake):
    lean(site).load(moves_lake, 30, 50)
    dump(site)
    site.load(moves_lake, 2, 29)
    with site.api() as api, client_of(api) as client:
        with pytest.raises(HoleError, match="2 to 29 are not in the dump"):
            replayed(client, site)
        dump(site)
        assert as_moves(replayed(client, site)) == on_disk(site) == moves(2, 50)


def ranges(site):
    return [tuple(own.values()) for own in manifest(site)["ranges"]]


def test_replay_stops_at_a_hole_between_ranges_and_can_start_after_it(site, moves_lake):
    lean(site).load(moves_lake, 2, 30)
    site.load(moves_lake, 50, 70)
    dump(site)
    site.load(moves_lake, 71, LAST)
    assert ranges(site) == [(2, 30, None, "1"), (50, 70, None, "1")]
    with site.api() as api, client_of(api) as client:
        with pytest.raises(HoleError, match="31 to 49"):
            replayed(client, site)
        with connect(site.url) as connection:
            prune(connection, 60, 20)
        assert as_moves(replayed(client, site, from_ledger=50)) == moves(50)
    assert dump(site).omissions() == ["ledgers 31-49 were dropped by retention before they were dumped"]


def test_a_skipped_range_that_is_filled_later_joins_the_dump(site, moves_lake):
    lean(site).load(moves_lake, 2, 24)
    site.load(moves_lake, 30, 50)
    site.command("skip", "--from", 25, "--to", 29)
    assert dump(site).omissions() == ["ledgers 25-29 were skipped"]
    assert manifest(site)["skipped"] == [{"from_ledger": 25, "to_ledger": 29}]
    site.load(moves_lake, 25, 29)
    dump(site)
    assert (on_disk(site), manifest(site)["skipped"], ranges(site)) == (moves(2, 50), [], [(2, 50, None, "1")])


def test_the_manifest_names_the_contracts_of_each_range_through_retention(site, moves_lake):
    lean(site).load(moves_lake, 2, 19)
    site.load(moves_lake, 20, 59, contracts=[A])
    dump(site)
    assert ranges(site) == [(2, 19, None, "1"), (20, 59, [A], "1")]
    with connect(site.url) as connection:
        prune(connection, 40, 20)
    site.load(moves_lake, 20, 59, contracts=[B])
    dump(site)
    assert ranges(site) == [(2, 19, None, "1"), (20, 39, [A], "1"), (40, 59, sorted([A, B]), "1")]
    assert on_disk(site) == [move for move in moves(2, 59) if move[1] == A or not 20 <= move[0] <= 39]
    with site.api() as api, client_of(api) as client:
        files = []
        live = replayed(client, site, where={"contract_id": B}, on_file=files.append)
        assert [file.entry.to_ledger for file in files] == [19]
        assert as_moves(live) == [move for move in moves(20, 59) if move[1] == B]


def doubled(version, *columns):
    """Version 1 is the ledger's number, and later ones double it from ledger 30 on."""

    @table(columns=[Integer("n"), *map(Integer, columns)], version=version, name="numbers")
    def numbers(events):
        ledger = pl.col("ledger").cast(pl.Int64)
        number = pl.when((ledger >= 30) & (version > 1)).then(2 * ledger).otherwise(ledger)
        return events.select("event_id", n=number, **dict.fromkeys(columns, ledger))

    return numbers


def numbers_on_disk(site):
    return pl.read_parquet(site.folder / "dumps/numbers")["n"].to_list()


def test_a_stale_tables_files_stay_until_their_replacements_exist(site, moves_lake):
    site.install(doubled(1))
    site.load(moves_lake, 2, 59)
    dump(site, "numbers")
    with connect(site.url) as connection:
        prune(connection, 20, 20)
    site.install(doubled(2))
    site.load(moves_lake, 60, LAST)
    assert dump(site, "numbers").omissions() == ["ledgers 20-59 are stale until `lumen-etl rebuild`"]
    assert numbers_on_disk(site) == [move[0] * (1 + (move[0] >= 60)) for move in moves()]

    site.load(None, 20, 59, tables=["numbers"])
    assert dump(site, "numbers").rows_written == len(moves(20, 59))
    rebuilt = [move[0] * (1 + (move[0] >= 30)) for move in moves()]
    assert numbers_on_disk(site) == rebuilt
    assert [(own["to_ledger"], own["schema_version"][0]) for own in manifest(site, "numbers")["ranges"]] == [
        (19, "1"),
        (LAST, "2"),
    ]

    before = manifest(site, "numbers")
    with connect(site.url) as connection:
        drop_tables(connection, [site.catalog.appends["numbers"].spec])
    site.load(None, 20, LAST, tables=["numbers"])
    with pytest.raises(ConfigError, match=r"ledgers 2-19, and is left as it is: retention"):
        dump(site, "numbers")
    assert (numbers_on_disk(site), manifest(site, "numbers")) == (rebuilt, before)


def test_new_columns_replace_a_dump_only_once_rebuilt_and_a_crash_loses_no_file(site, moves_lake, monkeypatch):
    site.install(doubled(1))
    site.load(moves_lake, 2, 59)
    dump(site, "numbers")
    site.install(doubled(2, "other"))
    site.load(None, 2, 19, tables=["numbers"])
    with pytest.raises(ConfigError, match=r"ledgers 20-59, and is left as it is.*rebuild"):
        dump(site, "numbers")
    site.load(None, 20, 59, tables=["numbers"])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):  # noqa: PT012
        patch.setattr(parquet, "read_stored", Mock(side_effect=OSError("the disk is full")))
        dump(site, "numbers")
    assert numbers_on_disk(site) == [move[0] for move in moves(2, 59)]
    dump(site, "numbers")
    assert numbers_on_disk(site) == [move[0] * (1 + (move[0] >= 30)) for move in moves(2, 59)]


def test_an_object_store(fed, monkeypatch):
    objects = {}

    def bucket(request):
        if request.method == "PUT":
            assert "AWS4-HMAC-SHA256" in request.headers["authorization"]
            objects[request.path] = request.get_data()
        if "list-type" in request.args:
            return Response("<ListBucketResult></ListBucketResult>")
        body = b"" if request.method == "PUT" else objects.get(request.path)
        return Response(
            body, 404 if body is None else 200, {"ETag": "1", "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        )

    with http_server(bucket) as url:
        for name, value in {"ENDPOINT": url, "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "s", "REGION": "r"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        dump(fed[0], url="s3://bucket/dumps")
        rows = []
        client_of(fed[1]).replay("s3://bucket/dumps", lambda b: rows.extend(b.rows), table="transfers", tail=False)
    assert (as_moves(rows), len(objects)) == (moves(), 5)


def test_the_asset(site, moves_lake):
    lean(site).load(moves_lake, 2, 50)
    with site.pipeline(dump_url=str(site.folder / "dumps")) as pipeline, dg.DagsterInstance.ephemeral() as instance:
        instance.add_dynamic_partitions(NO_PREFIX.partitions, keys := [key_of(20, 20), key_of(40, 20)])
        resources = {NO_PREFIX.pipeline_resource: pipeline}
        run = partial(dg.materialize, [build_dumps(NO_PREFIX, site.catalog)], instance=instance, resources=resources)
        assert run(partition_key=keys[0]).success
        assert on_disk(site) == moves(2, 39)
        with pytest.raises(dg.Failure, match="not every ledger up to 59"):
            run(partition_key=keys[1])
