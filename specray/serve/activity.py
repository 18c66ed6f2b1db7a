"""Tells from outside whether a process works, by what its machine has counted.

The process itself cannot be asked: a long call into a compiler or a slow disk may hold its GIL.
"""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from specray.models.specs.model import Source

# Both are well above what Ray's own threads use in an idle worker.
_BUSY_CORE_SHARE = 0.05
_BUSY_BYTES = 1 << 20


class Activity(NamedTuple):
    """A reading of a process and its descendants."""

    time_s: float
    is_stopped: bool
    cpu_s: float
    io_bytes: int  # read and written
    resident_bytes: int  # shows the reads of a mapped file, which not every file system counts
    runnable: frozenset[int]  # the threads that are on a core or wait for one
    downloaded_bytes: int


class Progress:
    """Follows the readings of one process."""

    def __init__(self) -> None:
        self._last: Activity | None = None
        self._last_busy: Activity | None = None

    def advances(self, now: Activity) -> bool:
        """Whether it has worked since the last reading. The first reading counts as work."""
        last, since = self._last, self._last_busy
        is_busy = not (last and since) or _computes(last, now) or _transfers(since, now)
        self._last, self._last_busy = now, now if is_busy else since
        return is_busy


def read_activity(pid: int, downloads: Sequence[Source] = ()) -> Activity:
    """`downloads` are the hub's models that it fetches, or waits for another process to fetch."""
    root = psutil.Process(pid)
    cpu_s, io_bytes, resident_bytes, runnable = 0.0, 0, 0, set()
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):  # a child may end at any time
            cpu_s += sum(process.cpu_times()[:4])  # with the children that have ended
            resident_bytes += process.memory_info().rss
            runnable |= {thread.id for thread in process.threads() if _is_runnable(thread.id)}
            if hasattr(process, "io_counters"):  # not every system has them
                io = process.io_counters()
                io_bytes += io.read_chars + io.write_chars + io.read_bytes
    return Activity(
        time.monotonic(),
        root.status() == psutil.STATUS_STOPPED,
        cpu_s,
        io_bytes,
        resident_bytes,
        frozenset(runnable),
        sum(map(_count_cached_bytes, downloads)),
    )


def _computes(before: Activity, now: Activity) -> bool:
    """On a busy machine it may get almost no CPU time, but the same thread keeps asking for it."""
    share = abs(now.cpu_s - before.cpu_s) / (now.time_s - before.time_s)
    return share >= _BUSY_CORE_SHARE or bool(now.runnable & before.runnable)


def _transfers(before: Activity, now: Activity) -> bool:
    moved = abs(now.io_bytes - before.io_bytes) + abs(now.resident_bytes - before.resident_bytes)
    return moved >= _BUSY_BYTES or now.downloaded_bytes != before.downloaded_bytes


def _is_runnable(thread_id: int) -> bool:
    try:
        return psutil.Process(thread_id).status() == psutil.STATUS_RUNNING
    except psutil.Error:
        return False


def _count_cached_bytes(source: Source) -> int:
    """Of the model's files in the hub's cache, the incomplete ones included."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    name = repo_folder_name(repo_id=source.name, repo_type="model")
    total = 0
    for path in Path(source.download_dir or constants.HF_HUB_CACHE, name).glob("blobs/*"):
        with contextlib.suppress(OSError):  # a file is renamed once it is complete
            total += path.stat().st_blocks * 512  # its length may be set before its content comes
    return total
