"""Notices saves of the plugins' editable files."""

import threading
from pathlib import Path

import watchfiles

from lumen_etl.pipeline.plugins.snapshots import SUFFIXES, Snapshot

# An editor may save in several steps. They count as one save once the files have been left alone for this long.
_QUIET_MS = 50


class SaveWatcher:
    """Watches the folders of a snapshot of the plugins' files, on a thread of its own."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.may_have_changed = threading.Event()
        """The watcher sets this after a save. The caller clears it before reading the files."""
        self._paths = self.paths_of(snapshot)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @staticmethod
    def paths_of(snapshot: Snapshot) -> set[Path]:
        """Returns the folders to watch: the snapshot's, and those that its linked files really lie in."""
        links = [path for path in map(Path, snapshot.files) if path.is_symlink()]
        return {*(Path(folder).resolve() for folder in snapshot.folders), *(link.resolve().parent for link in links)}

    def covers(self, snapshot: Snapshot) -> bool:
        return self._paths == self.paths_of(snapshot)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while self._paths and not self._stop.is_set():
            identities = self._identities()
            if paths := [path for path in self._paths if path.is_dir()]:
                saves = watchfiles.watch(
                    *paths,
                    watch_filter=lambda _, path: path.endswith(SUFFIXES) or not Path(path).suffix,
                    step=_QUIET_MS,
                    stop_event=self._stop,
                    rust_timeout=500,
                    yield_on_timeout=True,
                    ignore_permission_denied=True,
                )
                for number, changes in enumerate(saves):
                    if changes or number == 0:  # A file may have been saved just before the watch began.
                        self.may_have_changed.set()
                    # If a folder has been replaced, its watch went with it.
                    if self._identities() != identities or any(Path(path) in self._paths for _, path in changes):
                        break
            self._stop.wait(0.1)

    def _identities(self) -> dict[Path, int]:
        """Returns the inode of each folder that exists."""
        try:
            return {path: path.stat().st_ino for path in self._paths if path.is_dir()}
        except FileNotFoundError:
            return {}
