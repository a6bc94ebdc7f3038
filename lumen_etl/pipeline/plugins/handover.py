"""Hands a snapshot of the plugins' code from `up` or `dev` to the services that they run, through a private folder.

A snapshot is a copy of the plugins' editable files. A service finds the folder in an environment variable. A process
that was started on its own has no such folder, and imports plugins from disk.
"""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lumen_etl.pipeline.plugins.snapshots import Snapshot

_FOLDER_VARIABLE, _TIMEOUT_VARIABLE = "LUMEN_HANDOVER_FOLDER", "LUMEN_HANDOVER_TIMEOUT"
_MAX_DRAIN_SECS = 1


@dataclass(frozen=True)
class Handover:
    """The folder that a supervisor shares with its services."""

    folder: Path
    timeout_secs: float | None = None
    """How long `dev` lets one call of a plugin's code run. None under `up`."""

    @property
    def is_for_dev(self) -> bool:
        return self.timeout_secs is not None

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables from which `current_handover` makes this object again in a service."""
        return {_FOLDER_VARIABLE: str(self.folder), _TIMEOUT_VARIABLE: str(self.timeout_secs or "")}

    def publish(self, snapshot: Snapshot) -> None:
        """Makes this the snapshot that services load. Running API workers notice that, and reload."""
        # Each snapshot has a file of its own name, so the link's target tells a reader whether it has the newest.
        file, link = self.folder / f"plugins-{uuid.uuid4().hex}", self.folder / f"link-{uuid.uuid4().hex}"
        file.write_bytes(msgspec.msgpack.encode(snapshot))
        link.symlink_to(file.name)
        kept = {file.name, self.published_id()}  # A service may be opening the one that is being replaced.
        link.replace(self.folder / "plugins")
        for old in [path for path in self.folder.glob("plugins-*") if path.name not in kept]:
            old.unlink()

    def published_id(self) -> str | None:
        """Returns text that changes with each `publish`, or None before the first."""
        try:
            return (self.folder / "plugins").readlink().name
        except FileNotFoundError:
            return None

    def published(self) -> Snapshot:
        return msgspec.msgpack.decode((self.folder / "plugins").read_bytes(), type=Snapshot)

    @contextmanager
    def serving_request(self) -> Iterator[None]:
        """Waits until no `pausing_requests` block is running, and makes the next one wait for this block."""
        with (self.folder / "requests.lock").open("a") as running:
            with (self.folder / "pause.lock").open("a") as pause:
                fcntl.flock(pause, fcntl.LOCK_SH)
                fcntl.flock(running, fcntl.LOCK_SH)
            yield

    @contextmanager
    def pausing_requests(self) -> Iterator[None]:
        """Holds new requests back during the block, which starts when the running ones have ended, or after a second.

        Columns and code can then change together, so no route meets the columns of another version of its plugin.
        """
        with (self.folder / "pause.lock").open("a") as pause, (self.folder / "requests.lock").open("a") as running:
            fcntl.flock(pause, fcntl.LOCK_EX)
            deadline = time.monotonic() + _MAX_DRAIN_SECS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.005)
            yield


def current_handover() -> Handover | None:
    """Returns the folder of the supervisor that started this process, or None if there is none."""
    if not (folder := os.environ.get(_FOLDER_VARIABLE)):
        return None
    return Handover(Path(folder), float(timeout) if (timeout := os.environ.get(_TIMEOUT_VARIABLE)) else None)


def is_under_dev() -> bool:
    """Returns whether `lumen-etl dev` started this process."""
    return bool(os.environ.get(_TIMEOUT_VARIABLE))
