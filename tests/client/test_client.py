import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest
import zstandard
from werkzeug.wrappers import Response

from lumen_etl.cli.ports import unused_address
from lumen_etl.client import (
    ApiError,
    CancelledError,
    Client,
    ClientError,
    Cursor,
    HoleError,
    IntegrityError,
    LedgerRange,
    PostgresSink,
    RewindError,
    SinkError,
    SqliteSink,
    TransportError,
    UsageError,
    check_sink,
    consumer,
    feed,
    transport,
)
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.pruning import erase
from lumen_etl.testing.economy import USERS
from lumen_etl.testing.showcase import BADGES, COIN, PAIR
from tests.support import fold_consumer
from tests.support.feeds import HOLDERS, HUGE, LAST, A, B, as_moves, client_of, in_thread, lean, moves, want
from tests.support.harness import http_server, wait_until

MOVES = (
    "create table moves (row_id text unique, ledger int, contract_id text, from_addr text, to_addr text, amount text)"
)
CHANGED = (27, 31, 45)


class Store:
    def __init__(self, kind, site):
        self.kind, self.where = kind, site.url if kind is PostgresSink else site.folder / "sink.db"
        self.run(MOVES)

    def run(self, statement):
        with closing(connect(self.where) if self.kind is PostgresSink else sqlite3.connect(self.where)) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def sink(self, tables=("moves",), **options):
        return self.kind(self.where, "test", tables, **options)

    @property
    def moves(self):
        rows = self.run("select ledger, contract_id, from_addr, to_addr, amount from moves order by row_id")
        return [(*row[:4], int(row[4])) for row in rows]

    @property
    def checkpoint(self):
        return self.run("select max(cursor) from lumen_checkpoints")[0][0]


@pytest.fixture(params=[PostgresSink, SqliteSink])
def store(request, new_site):
    return Store(request.param, new_site())


def keep(batch):
    batch.insert("moves")


def catch_up(client, handler=keep, **options):
    return client.consume(handler, table="transfers", tail=False, **options)


@contextmanager
def relay(api, meddle):
    """A server in front of the API. `meddle` gets the request and the API's response, and may return another."""

    def answer(request):
        real = api.get(request.full_path, headers={"accept": request.headers["accept"]})
        headers = {name: value for name, value in real.headers.items() if name.startswith("x-lumen")}
        response = Response(real.content, real.status_code, headers)
        return meddle(request, response) or response

    with http_server(answer) as url:
        yield url


def test_importing_it_brings_nothing_heavy():
    heavy = "import sys, lumen_etl.client; print({'dagster', 'numba', 'polars', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", heavy], text=True) == "set()\n"


def test_where_the_token_comes_from(monkeypatch):
    with http_server(lambda request: Response(f'{{"sent": "{request.headers.get("authorization")}"}}')) as url:
        assert Client(url).health()["sent"] == "None"
        monkeypatch.setenv("LUMEN_TOKEN", " env\r\n")
        sent = [Client(url, token).health()["sent"] for token in (None, "given", " ")]
    assert sent == ["Bearer env", "Bearer given", "None"]


def test_a_compressed_reply_in_any_framing():
    whole, unsized = zstandard.compress(b'{"a": 1}'), zstandard.ZstdCompressor(write_content_size=False)
    bodies = [whole, unsized.compress(b'{"a": 1}'), zstandard.compress(b'{"a"') + zstandard.compress(b": 1}")]
    bodies += [whole[:-2], b"nonsense"]
    with http_server(lambda request: Response(bodies.pop(0), headers={"content-encoding": "zstd"})) as url:
        assert [Client(url).health() for _ in range(3)] == [{"a": 1}] * 3
        for _ in range(2):
            with pytest.raises(TransportError, match="DecodingError"):
                Client(url).health()


def test_the_rest_routes(showcase):
    site = showcase[0]
    with site.api() as api, client_of(api) as client:
        sent = [row for row in site.rows("transfers")[::-1] if row["from_addr"] == USERS[0]]
        assert sent
        assert [row | {"ledger_closed_at": 0} for row in client.transfers(from_addr=USERS[0], limit=3)] == [
            row | {"ledger_closed_at": 0} for row in sent
        ]
        assert [row["sell_amount"] for row in client.swaps(PAIR)] == [
            row["sell_amount"] for row in site.rows("swaps")[::-1] if row["contract_id"] == PAIR
        ]
        newest = next(client.events(COIN, since=datetime.fromtimestamp(0, UTC)))
        assert client.event(newest["event_id"]) == newest
        assert newest in client.transaction(newest["tx_hash"])["data"]
        assert (type(newest["value"]), type(newest["ledger_closed_at"])) == (bytes, datetime)
        assert len(list(client.contracts())) == site.value("select count(*) from lumen.contracts")
        assert len(list(client.nfts(BADGES))) == site.value("select count(*) from nft_events")
        held = site.value("select sum(amount) from balances where contract_id = %s", COIN)
        assert sum(row["amount"] for row in client.balances(COIN)) == held
        assert client.call(COIN, "decimals")["result"] == client.token(COIN)["decimals"]
        assert next(client.history(COIN))["wasm_hash"]
        with pytest.raises(UsageError, match="no filter recipient"):
            client.transfers(recipient=USERS[0])
        tagged = [row["event_type"] for row in client.walk(decoded=True)]
        for name in ("transfers", "swaps", "nft_events", "liquidity_events"):
            assert tagged.count(name) == site.value(f"select count(*) from {name}")


def test_both_sinks_pass_the_kit_and_a_careless_one_does_not(store):
    def ledgers(table):
        query = f"select ledger from {table}"
        return lambda transaction: [row[0] for row in (transaction.execute(query) if transaction else store.run(query))]

    class Careless(store.kind):
        def roll_back(self, ledger, cursor):
            super().roll_back(ledger + 1, cursor)

    for name in ("good", "bad"):
        store.run(f"create table {name} (ledger int unique)")
    check_sink(lambda undo: store.sink(["good"], on_rollback=undo), "good", ledgers("good"))
    with pytest.raises(AssertionError, match="includes its own ledger"):
        check_sink(lambda undo: Careless(store.where, "bad", ["bad"], on_rollback=undo), "bad", ledgers("bad"))


def test_what_a_sink_refuses_before_any_fetch(store):
    client = Client(f"http://{unused_address()}")
    for tables, options in (([], {}), (['moves"; --'], {}), (["absent"], {}), (["moves"], {"ledger_column": "block"})):
        with pytest.raises(SinkError):
            catch_up(client, sink=store.sink(tables, **options), cursor=Cursor.at_ledger(5))
    with closing(store.sink()) as first:
        first.open()
        with pytest.raises(SinkError, match="another consumer"):
            catch_up(client, sink=store.sink())


def test_a_failed_batch_commits_nothing_and_a_restart_goes_on(fed, store):
    client, calls = client_of(fed[1]), []

    def fail_third(batch):
        keep(batch)
        calls.append(batch.cursor)
        if len(calls) == 3:
            batch.transaction.commit()

    with pytest.raises(Exception, match=r"not authorized|forbidden"):
        catch_up(client, fail_third, sink=store.sink(), limit=10)
    assert (len(calls), store.checkpoint, store.moves) == (3, calls[1], moves()[:20])
    assert catch_up(client, sink=store.sink(), from_ledger=70).rows == len(moves()) - 20
    assert catch_up(client, sink=store.sink(), cursor=calls[0]).rows == len(moves()) - 10
    assert store.moves == moves()


def test_a_long_page_of_columns_commits_in_batches_that_can_each_be_resumed(fed, store, monkeypatch):
    monkeypatch.setattr(feed, "MAX_ROWS", 10)
    requests, reports = [], []

    def fail_third(batch):
        keep(batch)
        if len(reports) == 2:
            raise ZeroDivisionError

    with relay(fed[1], lambda request, _: requests.append(request.path)) as url, Client(url, strict=True) as client:
        with pytest.raises(ZeroDivisionError):
            catch_up(client, fail_third, sink=store.sink(), on_progress=reports.append)
        assert (store.moves, store.checkpoint, requests.count("/v1/rows")) == (moves()[:20], reports[1].cursor, 1)
        assert [report.scanned_ledger for report in reports] == [moves()[9][0] - 1, moves()[19][0] - 1]
        assert catch_up(client, sink=store.sink()).rows == len(moves()) - 20
    assert store.moves == moves()


def test_a_sink_stores_the_rows_as_the_handler_left_them(fed, store):
    def double(batch):
        for row in batch.rows:
            row["amount"] *= 2
        del batch.rows[0]
        keep(batch)

    catch_up(client_of(fed[1]), double, sink=store.sink())
    assert store.moves == [(*move[:4], 2 * move[4]) for move in moves()[1:]]


def test_a_server_that_sends_only_rows_is_consumed(fed, store):
    def answer(request):
        real = fed[1].get(request.full_path)
        return Response(real.content, headers={"x-lumen-signature": real.headers.get("x-lumen-signature", "")})

    with http_server(answer) as url, Client(url, strict=True) as client:
        catch_up(client, sink=store.sink())
    assert store.moves == moves()


@pytest.mark.parametrize("other", [None, b"\\\0"])
def test_postgresql_gets_each_value_as_it_is(site, other):
    site.query(
        "create table odd (ledger int, text text, number numeric, yes bool, at timestamptz, tree jsonb, other bytea)"
    )
    texts = ["", None, "\\N", "a\tb\nc\rd", "\\.", "\\", "é\u2028\U0001f600"]
    rows = [
        {
            "ledger": ledger,
            "text": text,
            "number": [-HUGE, 0, None][ledger % 3],
            "yes": [True, False, None][ledger % 3],
            "at": [datetime(2026, 6, 19, 1, 2, 3, 4, UTC), None][ledger % 2],
            "tree": {"text": text},
            "other": other,
        }
        for ledger, text in enumerate(texts)
    ]
    with closing(PostgresSink(site.url, "odd", ["odd"])) as sink:
        sink.open()
        with sink.commit("cursor"):
            sink.insert("odd", rows)
    assert site.query("select * from odd order by ledger") == rows


def test_postgres_stores_json_in_text_and_in_a_domain(site):
    site.query("create domain document as jsonb; create table odd (ledger int, plain text, tree document)")
    values = [["a,b", 1], {"key": "value"}, None]
    with closing(PostgresSink(site.url, "odd", ["odd"])) as sink:
        sink.open()
        with sink.commit("cursor"):
            sink.insert("odd", [{"ledger": n, "plain": value, "tree": value} for n, value in enumerate(values)])
    found = site.query("select plain::jsonb, tree::jsonb from odd order by ledger")
    assert found == [{"plain": value, "tree": value} for value in values]


def test_sqlite_never_rounds_an_amount(fed, site):
    store = Store(SqliteSink, site)
    store.run("create table sums (ledger int, amount numeric)")
    with pytest.raises(SinkError, match=f"round {HUGE}"):
        catch_up(client_of(fed[1]), lambda batch: batch.insert("sums"), sink=store.sink(["sums"]))


def test_progress_health_and_labels(fed, monkeypatch):
    client, calls, reports = client_of(fed[1]), [], []
    filters = {"b": {"contract_id": B}, "mine": {"to_addr": HOLDERS[0]}}
    on = {label: lambda batch, label=label: calls.append((label, as_moves(batch.rows))) for label in ("mine", "b")}
    catch_up(client, lambda batch: calls.append(("all", as_moves(batch.rows))), filters=filters, on=on)
    mine, of_b = [m for m in moves() if m[3] == HOLDERS[0]], [m for m in moves() if m[1] == B]
    assert calls == [("all", [m for m in moves() if m in mine + of_b]), ("mine", mine), ("b", of_b)]
    for wrong in ({"filters": filters, "on": {"b": print}}, {"to_addr": HOLDERS[0]}):
        with pytest.raises(UsageError):
            catch_up(client, **wrong)

    rare = {"table": "transfers", "where": {"amount": 1}, "to_ledger": 60}
    idle = client.consumer(pytest.fail, on_progress=reports.append, **rare)
    assert not idle.is_healthy
    idle.run()
    assert [(report.rows, report.scanned_ledger, report.lag) for report in reports] == [(0, 60, LAST - 60)]
    assert idle.is_healthy
    monkeypatch.setattr(consumer, "HEALTHY_SECS", 0)
    assert not idle.is_healthy


def test_every_method_forwards_every_filter(fed):
    client, start = client_of(fed[1]), Cursor.at_ledger(70)
    reading = {"table": "transfers", "where": {"contract_id": A}, "filters": {"x": {"to_addr": HOLDERS[2]}}}
    reading["fields"] = ["amount"]
    expected = [m[4] for m in moves(70) if m[1] == A and m[3] == HOLDERS[2]]
    consumed, heard, stop = [], [], threading.Event()
    client.consume(lambda batch: consumed.extend(batch.rows), cursor=start, tail=False, **reading)

    def hear(row):
        heard.append(row)
        if len(heard) == len(expected):
            stop.set()

    client.subscribe(hear, start, stop=stop, **reading)
    assert consumed == heard == client.page(start, **reading).rows == list(client.walk(start, **reading))
    assert [row["amount"] for row in heard] == expected
    assert heard[0].keys() == {"amount", "cursor", "ledger", "event_type", "labels"}


def test_a_rewind_in_each_kind_of_consumer(site, store, moves_lake, changed_lake):
    lean(site).load(moves_lake, 2, LAST)
    with site.api() as api, client_of(api) as client:
        catch_up(client, sink=store.sink())
        before, steps = store.checkpoint, []
        site.load(changed_lake, 2, LAST, force=True)

        def undo(transaction, ledger):
            steps.append(("undo", ledger, transaction.execute("select count(*) from moves").fetchone()[0]))

        for options, complaint in (
            ({"sink": store.sink(on_rollback=undo), "max_rollback_depth": 52}, "max_rollback_depth=53"),
            ({"sink": store.sink(append_only=True)}, "append-only"),
            ({"cursor": before}, "give `sink` or `on_rewind`"),
        ):
            with pytest.raises(RewindError, match=complaint):
                catch_up(client, **options)
        with pytest.raises(RewindError):
            list(client.walk(before, table="transfers"))
        assert (store.moves, store.checkpoint, steps) == (moves(), before, [])

        def crash(ledger, cursor):
            steps.append(("observed", store.moves == moves(2, 26), store.checkpoint == cursor))
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            catch_up(client, sink=store.sink(on_rollback=undo), on_rewind=crash)
        catch_up(client, sink=store.sink(on_rollback=undo))
        assert steps == [("undo", 27, len(moves())), ("observed", True, True)]
        assert store.moves == moves(changed=CHANGED)

        own = moves()

        def cut(ledger, _):
            own[:] = [move for move in own if move[0] < ledger]

        catch_up(client, lambda batch: own.extend(as_moves(batch.rows)), cursor=before, on_rewind=cut)
        assert own == moves(changed=CHANGED)

        with connect(site.url) as connection:
            erase(connection)
        catch_up(client, sink=store.sink())
        assert (store.moves, store.checkpoint) == ([], None)
        site.load(moves_lake, 5, 9)
        catch_up(client, sink=store.sink())
        assert store.moves == moves(5, 9)


def test_a_fold_survives_kills_backfills_in_any_order_and_a_rebuild(site, new_site, moves_lake, changed_lake):
    rng, target = random.Random(7), new_site()
    target.query(fold_consumer.SCHEMA)
    lean(site).load(moves_lake, 60, LAST)
    want(site, 2, LAST)
    writes = [
        (moves_lake, 2, 19),
        (moves_lake, 40, 59),
        (moves_lake, 20, 39),
        *[None] * 3,
        (changed_lake, 2, LAST),
        None,
    ]
    totals = f"select contract_id, holder, sum(change) as amount from transfers, {fold_consumer.SIDES} group by 1, 2"
    with site.api() as api:

        def start():
            wait_until(
                lambda: not target.query("select 1 from pg_stat_activity where datname = current_database() offset 1")
            )
            command = [sys.executable, "-m", "tests.support.fold_consumer", str(api.base_url), target.url]
            process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
            assert process.stdout.readline()
            return process

        for write in writes:
            with start() as process:
                if write:
                    site.load(*write, force=True)
                time.sleep(rng.uniform(0, 0.2))
                process.kill()
            assert process.returncode == -signal.SIGKILL
        with start() as process:
            wait_until(lambda: as_moves(target.query("select * from moves order by 1")) == moves(changed=CHANGED))
            process.terminate()
        assert process.returncode == 0
    assert target.query("select * from holdings order by 1, 2") == site.query(
        f'select * from ({totals}) as sums order by contract_id collate "default", holder collate "default"'
    )


def test_sigterm_lets_the_batch_commit(fed, site):
    store = Store(PostgresSink, site)

    def interrupted(batch):
        os.kill(os.getpid(), signal.SIGTERM)
        keep(batch)

    client_of(fed[1]).consume(interrupted, table="transfers", sink=store.sink(), limit=5)
    assert store.moves == moves()[:5]


def test_a_walk_that_returns_is_complete(site, moves_lake):
    lean(site).load(moves_lake, 2, 30)
    site.load(moves_lake, 40, 50)
    with site.api() as api, client_of(api) as client:
        assert as_moves(client.walk(table="transfers", to_ledger=30, limit=9)) == moves(2, 30)
        assert as_moves(client.walk(table="transfers", from_ledger=45)) == moves(45, 50)
        with pytest.raises(HoleError, match="31 to 39"):
            list(client.walk())
        with pytest.raises(HoleError, match="51 to 60"):
            list(client.walk(from_ledger=45, to_ledger=60))
        site.command("skip", "--from", 31, "--to", 39)
        with pytest.raises(HoleError, match="31 to 39 were skipped"):
            list(client.walk())
        skipped, told = [], threading.Event()
        assert as_moves(client.walk(table="transfers", on_skipped=skipped.append)) == moves(2, 30) + moves(40, 50)
        client.subscribe(len, Cursor.at_ledger(30), stop=told, on_skipped=lambda one: (skipped.append(one), told.set()))
        assert skipped == [LedgerRange(31, 39)] * 2
        rows = client.walk(to_ledger=30, limit=1, stop=(stop := threading.Event()))
        next(rows)
        stop.set()
        with pytest.raises(CancelledError):
            next(rows)


def test_a_subscriber_starts_at_the_tip_and_loses_no_row(site, moves_lake, changed_lake):
    lean(site).load(moves_lake, 2, 19)
    heard, errors, rewinds, faults = [], [], [], [ValueError("once")]
    stop = threading.Event()

    def hear(row):
        if len(heard) == 4 and faults:
            raise faults.pop()
        heard.append(row)
        if len(heard) == len(moves(20, 30)):
            stop.set()

    with site.api() as api, client_of(api, strict=True) as client:
        options = {"table": "transfers", "on_error": errors.append, "on_rewind": rewinds.append}
        with in_thread(lambda _: client.subscribe(hear, stop=stop, **options)):
            wait_until(
                lambda: site.query(
                    "select 1 from pg_stat_activity where datname = current_database() and query ^@ 'listen'"
                )
            )
            site.load(moves_lake, 20, 29)
            wait_until(lambda: len(heard) == len(moves(20, 29)))
            site.load(changed_lake, 20, 30, force=True)
        assert (as_moves(heard), list(map(str, errors))) == (moves(20, 30), ["once"])
        assert [rewind.ledger for rewind in rewinds] == [27]
        with pytest.raises(ApiError, match="not a cursor"):
            client.subscribe(print, "nonsense")
        with pytest.raises(ZeroDivisionError):
            client.subscribe(lambda row: 1 / 0, Cursor.at_ledger(2))


def test_a_subscriber_reconnects_after_a_cut_and_ends_on_a_forged_frame(fed):
    api, asked, heard = fed[1], [], []

    def answer(request):
        if request.path == "/v1/keys":
            return Response(api.get(request.path).content)
        asked.append(request.args["cursor"])
        if len(asked) == 2:
            return Response("down", 503)
        with api.stream("GET", request.full_path) as stream:
            lines = stream.iter_lines()
            text = "".join(f"{next(lines)}\n" for _ in range(17))  # The types, two rows and half of another.
        return Response(text.replace('"1100"', '"9"').replace('"1101"', '"9"'))

    with http_server(answer) as url, pytest.raises(IntegrityError, match="frame's signature is wrong"):
        Client(url, retry_delay=0.01).subscribe(heard.append, Cursor.at_ledger(10), table="transfers")
    assert as_moves(heard) == moves(10, 10)
    assert asked[1:] == [heard[1]["cursor"]] * 2


def test_signatures_and_keys(fed):
    api, fetches, mode = fed[1], [], {}
    (key,) = api.get("/v1/keys").json()["keys"]

    def meddle(request, response):
        if request.path == "/v1/keys":
            fetches.append(1)
            return Response("{}", 503) if len(fetches) == 1 else None
        if "signature" in mode:
            response.headers.pop("x-lumen-signature")
            response.headers.extend({"x-lumen-signature": mode["signature"]} if mode["signature"] else {})
        response.data = response.data.replace(*mode.get("forge", (b"", b"")))
        return None

    with relay(api, meddle) as url:
        client, strict, pinned = Client(url), Client(url, strict=True), Client(url, public_key=key["public_key"])
        with pytest.raises(ApiError) as outage:
            client.page(limit=1)
        assert outage.value.retryable
        assert client.page(limit=1) == client.page(limit=1) == pinned.page(limit=1)
        assert len(fetches) == 2
        mode["signature"] = "unknown:00"
        for own in (client, pinned):
            with pytest.raises(IntegrityError, match="unknown key"):
                own.page(limit=1)
        assert len(fetches) == 3
        mode["signature"] = None
        assert client.page(limit=1).rows
        with pytest.raises(IntegrityError, match="not signed"):
            strict.page(limit=1)
        mode.clear()
        mode["forge"] = b'"200"', b'"900"'
        for own in (client, strict):
            with pytest.raises(IntegrityError, match="signature is wrong"):
                own.page(limit=1)
            with pytest.raises(IntegrityError, match="signature is wrong"):
                catch_up(own, pytest.fail)  # This reads a page of columns.

    def narrowed(request, _):
        other = api.get(f"{request.full_path}&kind=mint")
        return Response(other.content, headers={"x-lumen-signature": other.headers["x-lumen-signature"]})

    with relay(api, narrowed) as url, pytest.raises(IntegrityError, match="signature is wrong"):
        Client(url, public_key=key["public_key"]).page(table="transfers")
    with pytest.raises(UsageError, match="needs `public_key`"):
        Client("http://lumen.invalid", strict=True)


def test_what_is_retried(fed, monkeypatch):
    script, times, observed = [], [], []

    def meddle(request, response):
        if request.path == "/v1/rows" and not times.append(time.monotonic()) and script:
            status, headers = script.pop(0)
            if status is None:
                time.sleep(1)
            return Response('{"code": "scripted", "error": "no"}', status or 200, headers)
        return None

    def run(read, *answers):
        script[:], times[:], observed[:] = answers, [], []
        return read()

    monkeypatch.setattr(transport, "MAX_RETRY_AFTER_SECS", 0.3)
    with relay(fed[1], meddle) as url:
        client = Client(url, retry_delay=0.01, timeout=0.8)

        def walk():
            return list(client.walk(to_ledger=2, on_error=observed.append))

        assert len(run(walk, (429, {"retry-after": "3000"}), (502, {}), (None, {}))) == 3
        assert [(type(error), error.retry_after) for error in observed] == [
            (ApiError, 3000),
            (ApiError, None),
            (TransportError, None),
        ]
        assert times[1] - times[0] >= 0.3
        assert (observed[2].retryable, type(observed[2].__cause__).__name__) == (True, "ReadTimeout")
        for read, status, tries in (
            (walk, 500, 4),
            (lambda: catch_up(client), 500, 4),
            (walk, 400, 1),
            (client.page, 500, 1),
        ):
            with pytest.raises(ClientError) as raised:
                run(read, *[(status, {})] * 9)
            assert (len(times), raised.value.retryable) == (tries, status == 500)
            assert (raised.value.code, raised.value.body) == ("scripted", {"code": "scripted", "error": "no"})
