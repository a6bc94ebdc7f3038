"""Checks any sink against the rules of commits and rollbacks."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

from lumen_etl.client.errors import SinkError
from lumen_etl.client.sinks.base import Sink, Undo


class _OnPurposeError(Exception):
    pass


def check_sink(make_sink: Callable[[Undo], Sink], table: str, stored_ledgers: Callable[[Any], Iterable[int]]) -> None:
    """Runs a sink through commits and rollbacks, and raises AssertionError naming the first rule that it breaks.

    `make_sink(on_rollback)` makes sinks of one new checkpoint. Their `table` is empty, and has a unique `ledger`.
    `stored_ledgers(transaction)` reads that column: in the transaction, or what is committed if that is None.
    """
    undone: list[list[int]] = []
    is_undo_failing = False

    def undo(transaction: Any, ledger: int) -> None:
        undone.append(sorted(stored for stored in stored_ledgers(transaction) if stored >= ledger))
        if is_undo_failing:
            raise _OnPurposeError

    def step(
        rule: str, work: Callable[[Sink], object], ledgers: list[int], cursor: str | None, *, fails: bool = False
    ) -> None:
        """Does the work, and sees what a restart would find."""
        with closing(make_sink(undo)) as sink:
            sink.open()
            with suppress(_OnPurposeError):
                work(sink)
                _require(not fails, f"{rule}: the exception must reach the caller")
        with closing(make_sink(undo)) as sink:
            found = sink.open(), sorted(stored_ledgers(None))
        _require(found == (cursor, ledgers), f"{rule}: expected {(cursor, ledgers)}, found {found}")

    def batch(ledgers: list[int], cursor: str, *, fails: bool = False) -> Callable[[Sink], None]:
        def work(sink: Sink) -> None:
            before = sorted(stored_ledgers(None))
            with sink.commit(cursor):
                sink.insert(table, [{"ledger": ledger} for ledger in ledgers])
                _require(sorted(stored_ledgers(None)) == before, "rows must not show before their checkpoint")
                if fails:
                    raise _OnPurposeError

        return work

    def second_writer(_: Sink) -> None:
        with closing(make_sink(undo)) as other, suppress(SinkError):
            other.open()
            _require(False, "a second writer on one checkpoint must be refused")

    step("a new sink is empty", second_writer, [], None)
    step("rows and checkpoint commit together", batch([5, 6, 7], "a"), [5, 6, 7], "a")
    step("a handler's exception commits nothing", batch([8], "b", fails=True), [5, 6, 7], "a", fails=True)
    step("a redelivered batch is harmless", batch([7, 8], "b"), [5, 6, 7, 8], "b")
    step("an empty batch moves the checkpoint", batch([], "c"), [5, 6, 7, 8], "c")
    is_undo_failing = True
    step("a failed undo cancels the rollback", lambda sink: sink.roll_back(7, "d"), [5, 6, 7, 8], "c", fails=True)
    is_undo_failing = False
    step("a rollback includes its own ledger", lambda sink: sink.roll_back(7, "d"), [5, 6], "d")
    step("a repeated rollback changes nothing", lambda sink: sink.roll_back(7, "d"), [5, 6], "d")
    step("a rollback to the start clears the checkpoint", lambda sink: sink.roll_back(5, None), [], None)
    _require(undone == [[7, 8], [7, 8], [], [5, 6]], "the undo must run before the delete, and see the doomed rows")


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise AssertionError(rule)
