"""Ends a process whose plugin code runs for too long, and records where that code hung or crashed.

Python's `faulthandler` writes the record, because it works even while the interpreter is stuck or dying.
"""

import faulthandler
import re
import sys
import threading
import time
import traceback
from collections.abc import Collection
from pathlib import Path
from types import FrameType

from lumen_etl.pipeline.plugins.handover import Handover
from lumen_etl.pipeline.plugins.snapshots import active_snapshot

_CHECK_SECS = 0.25


def _record_path(handover: Handover, process: str) -> Path:
    return handover.folder / f"{process}.fault"


def start_watchdog(handover: Handover, process: str) -> None:
    """Watches this process, under the name `process`, for as long as it lives."""
    timeout, record = handover.timeout_secs, _record_path(handover, process).open("w")
    assert timeout
    faulthandler.enable(record)

    def watch() -> None:
        started_at: dict[FrameType, float] = {}
        while True:
            now = time.monotonic()
            started_at = {call: started_at.get(call, now) for call in _plugin_calls()}
            longest = now - min(started_at.values(), default=now)
            # This replaces the last timer, so it also fires if some code keeps this thread from running.
            faulthandler.dump_traceback_later(max(timeout - longest, 0.001), file=record, exit=True)
            time.sleep(_CHECK_SECS)

    threading.Thread(target=watch, daemon=True).start()


def _plugin_calls() -> list[FrameType]:
    """Returns the frame of each call into a plugin's editable files that is running now, on any thread.

    It returns none while Numba is compiling a kernel, since that wait is not the plugin's fault.
    """
    files = snapshot.files if (snapshot := active_snapshot()) else {}
    frames = [frame for innermost in sys._current_frames().values() for frame, _ in traceback.walk_stack(innermost)]
    if any(frame.f_globals.get("__name__") == "numba.core.dispatcher" for frame in frames):
        return []
    return [frame for frame in frames if frame.f_code.co_filename in files]


def take_fault(handover: Handover, process: str, files: Collection[str]) -> str | None:
    """Returns a message that says where in `files` an ended process hung or crashed, or None if it did neither there.

    The record is deleted, so each fault is returned once.
    """
    path = _record_path(handover, process)
    if not (path.exists() and (record := path.read_text(errors="replace"))):
        return None
    path.unlink()
    if record.startswith("Timeout"):
        what = f"a plugin's code ran for over {handover.timeout_secs:g} s, so it was stopped"
    else:
        what = f"a plugin's code crashed: {record.splitlines()[0].removeprefix('Fatal Python error: ')}"
        record = record.partition("Current thread")[2].partition("\n\n")[0] or record
    by_printed_name = {file.encode("ascii", "backslashreplace").decode(): file for file in files}
    for name, line in re.findall(r'File "(.*)", line (\d+)', record):
        if name in by_printed_name:
            return f"{what} ({by_printed_name[name]}, line {line})"
    return None
