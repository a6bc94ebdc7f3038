"""Decides which snapshot of the plugins to apply after each save, and what to fall back to if it is broken.

A snapshot is a copy of the plugins' editable files. The services run the *published* one. A broken file is replaced by
its last good version, so it holds back neither the services nor the saves of other files.
"""

import multiprocessing
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from multiprocessing.process import BaseProcess
from pathlib import Path

from lumen_etl.cli.dev.applying import apply_snapshot
from lumen_etl.cli.dev.messages import NOT_LOADED, Accepted, Attempt, Finished, Rejected, Served
from lumen_etl.cli.dev.watchdog import take_fault
from lumen_etl.cli.dev.watching import SaveWatcher
from lumen_etl.cli.services import Services
from lumen_etl.cli.supervisor import log
from lumen_etl.cli.terminal import printable
from lumen_etl.config.environment import child_environment
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline.plugins.snapshots import Snapshot, take_snapshot
from lumen_etl.store.postgres.database import Database

_STAND_IN = f"raise ImportError({NOT_LOADED!r})".encode()


@dataclass
class _Child:
    """The process that is applying a snapshot."""

    attempt: Attempt
    process: BaseProcess
    pipe: Pipe
    accepted: Accepted | None = None


class Session:
    """The state of one run of `dev`. Call `tick` often; it never waits."""

    def __init__(self, settings: Settings, database: Database, services: Services) -> None:
        self._settings, self._database, self._services = settings, database, services
        self._handover = services.handover
        self._environment = child_environment(settings) | services.handover.variables
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload([apply_snapshot.__module__])
        os.environ["PYTHONSAFEPATH"] = "1"  # This keeps the user's folder off the fork server's `sys.path`.
        self._on_disk = take_snapshot(settings.plugins_dir)
        self._watcher = SaveWatcher(self._on_disk)
        self._saved: set[str] = set()
        """The files of the newest save."""
        self._saved_at = time.monotonic()
        self._shown: set[str] = set()
        """The errors that have been shown since that save."""
        self._shown_before: set[str] = set()
        """The errors of the save before it."""
        self._left_out: set[str] = set()
        """The files whose version on disk was found to be broken."""
        self._faulty: set[str] = set()
        """Those of them that hung or crashed."""
        self._published: Snapshot | None = None
        self._published_id: str | None = None
        self._running: Accepted | None = None
        self._fallback: Snapshot | None = None
        """The snapshot to go back to if the published one hangs or crashes."""
        self._is_falling_back = False
        self._is_reload_due = False
        """Whether the follower has been stopped for a switch, and it and the other services have yet to reload."""
        self._child: _Child | None = None
        log("dev", f"Watching {', '.join(self._on_disk.folders) or 'nothing: set PLUGINS_DIR'}")
        self._start(self._on_disk)

    @property
    def has_published(self) -> bool:
        return self._published is not None

    def close(self) -> None:
        self._end_child()
        self._watcher.close()

    def tick(self) -> None:
        """Acts on what has happened since the last call: a step of the child, a save, or a fault of the follower."""
        while self._child and self._child.pipe.poll():
            self._receive(self._child)
        if self._watcher.may_have_changed.is_set():
            self._watcher.may_have_changed.clear()
            self._read_save()
        if self._services.follower.process is None:
            self._check_follower()

    def _check_follower(self) -> None:
        """Falls back if the follower has ended in a plugin's code, unless a newer save may be about to mend that."""
        if not self._published or (self._child and self._child.attempt.snapshot != self._published):
            return
        if fault := take_fault(self._handover, "follow", self._published.files):
            self._end_child()
            self._fall_back([fault])

    def _read_save(self) -> None:
        """Starts to apply the files as they are now, if they have changed. That overtakes any earlier save."""
        try:
            snapshot = take_snapshot(self._settings.plugins_dir)
        except ConfigError as error:
            log("dev", f"error: {error}")
            return
        if not self._watcher.covers(snapshot):
            self._watcher.close()
            self._watcher = SaveWatcher(snapshot)
        if saved := snapshot.changes_from(self._on_disk):
            self._on_disk, self._saved, self._saved_at = snapshot, saved, time.monotonic()
            log("dev", f"Changed: {printable(', '.join(sorted(Path(path).name for path in saved)))}")
            self._end_child()
            self._is_falling_back = False
            self._left_out -= saved
            self._faulty -= saved
            self._shown_before, self._shown = self._shown, set()
            # Trying a file that hangs takes long, so it is tried again only if a helper was saved, which may mend it.
            is_helper_saved = any(b"hookimpl" not in snapshot.files.get(path, b"") for path in saved)
            if self._faulty and self._published and not is_helper_saved:
                snapshot = self._without(snapshot, self._faulty)
            self._start(snapshot)

    def _start(self, snapshot: Snapshot) -> None:
        changed = snapshot.changes_from(self._published) if self._published else set(snapshot.files)
        attempt = Attempt(self._settings, self._database, self._handover, snapshot, changed, self._running)
        ours, theirs = self._forks.Pipe()
        process = self._forks.Process(target=apply_snapshot, args=(attempt, self._environment, theirs))
        process.start()
        theirs.close()
        self._child = _Child(attempt, process, ours)

    def _receive(self, child: _Child) -> None:
        """Acts on the child's next message, or on its death."""
        try:
            message = child.pipe.recv()
        except (EOFError, OSError):
            child.process.join()
            fault = take_fault(self._handover, "apply", child.attempt.snapshot.files)
            message = Rejected(
                [fault or f"the process that ran the plugins ended with status {child.process.exitcode}"], is_fault=True
            )
        match message:
            case Accepted():
                child.accepted = message
                if child.attempt.changed and self._published:
                    # Stopped, the follower cannot pass a ledger while it may not write the table, and leave a gap.
                    self._services.follower.stop()
                    self._is_reload_due = True
                with suppress(OSError):
                    child.pipe.send(None)
            case Served():
                self._note_publication()
                if self._is_reload_due:
                    log("dev", f"Serving the new code, {time.monotonic() - self._saved_at:.1f} s after the save")
                self._reload_if_due()
            case Finished():
                self._end_child()
                if not self._published:
                    raise PluginError("the tables could not be set up; see the message above")
            case Rejected(errors, is_fault):
                self._end_child()
                if self._published and child.accepted and child.attempt.snapshot == self._published:
                    self._fall_back(errors)
                else:
                    self._leave_out(child.attempt, errors, is_fault=is_fault)

    def _end_child(self) -> None:
        """Kills the child, if there is one. Each write is a transaction, so the next child goes on from there."""
        if child := self._child:
            child.process.kill()
            child.process.join()
            child.pipe.close()
            self._note_publication()
            self._child = None
            self._reload_if_due()

    def _note_publication(self) -> None:
        """Records the child's snapshot as the published one, if the child has got that far."""
        assert self._child
        if (published_id := self._handover.published_id()) != self._published_id:
            snapshot = self._child.attempt.snapshot
            self._fallback = snapshot if self._is_falling_back else self._published
            self._published, self._published_id, self._running = snapshot, published_id, self._child.accepted
            self._left_out &= snapshot.changes_from(self._on_disk)
            self._faulty &= self._left_out
            take_fault(self._handover, "follow", ())  # A fault of the earlier code no longer matters.

    def _reload_if_due(self) -> None:
        if self._is_reload_due:
            self._is_reload_due = False
            self._services.reload()

    def _leave_out(self, attempt: Attempt, errors: list[str], *, is_fault: bool) -> None:
        """Shows why a snapshot failed its trial, and tries it again with the published versions of the broken files."""
        self._show(errors)
        snapshot = attempt.snapshot
        if not self._published:
            suspects = {path for path in attempt.changed if snapshot.files[path] != _STAND_IN}
            in_plugins_dir = {path for path in suspects if Path(path).parent == self._settings.plugins_dir}
            if not (broken := _named_in(errors, suspects) or in_plugins_dir):
                raise PluginError("the installed plugins cannot be run; see the message above")
            self._left_out |= broken
            self._start(snapshot.with_files(dict.fromkeys(broken, _STAND_IN)))
        elif broken := self._choose_broken(attempt.changed, errors):
            if is_fault:
                self._faulty |= _named_in(errors, broken) or broken - self._left_out
            self._left_out |= broken
            self._start(self._without(snapshot, broken))

    def _choose_broken(self, changed: set[str], errors: list[str]) -> set[str]:
        """Returns the changed files to blame for the errors.

        An error can show in another file than the one that causes it. So files that were broken before are suspected
        first, and the others only if the trial still fails without those.
        """
        named, broken_before = _named_in(errors, changed), changed & self._left_out
        # An error that was there before the newest save must come from an earlier one.
        earlier = changed - self._saved if self._shown_before.intersection(errors) else set()
        return named & broken_before or broken_before or earlier or named or changed & self._saved or changed

    def _without(self, snapshot: Snapshot, broken: set[str]) -> Snapshot:
        """Returns the snapshot with the published versions of the broken files, and tells the user so."""
        assert self._published
        names = printable(", ".join(sorted(Path(path).name for path in broken)))
        log("dev", f"The change to {names} is not applied. The last good code goes on running.")
        return snapshot.with_files({path: self._published.files.get(path) for path in broken})

    def _fall_back(self, errors: list[str]) -> None:
        """Shows how the published snapshot hung or crashed after its trial, and goes back to the one before it."""
        self._show(errors)
        published, fallback = self._published, self._fallback or self._published
        assert published
        assert fallback
        changed = published.changes_from(fallback)
        good_files = {path: fallback.files.get(path) for path in _named_in(errors, changed) or changed}
        good_files = good_files or dict.fromkeys(_named_in(errors, set(published.files)), _STAND_IN)
        if good_files:
            log("dev", "Going back to the last good code.")
            self._is_falling_back = True
            self._left_out |= good_files.keys()
            self._faulty |= good_files.keys()
            self._start(published.with_files(good_files))

    def _show(self, errors: list[str]) -> None:
        for error in (error for error in errors if error not in self._shown):
            self._shown.add(error)
            for line in f"error: {error}".splitlines():
                log("dev", printable(line))


def _named_in(errors: list[str], files: set[str]) -> set[str]:
    return {path for path in files if any(path in error for error in errors)}
