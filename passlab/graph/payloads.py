"""Moving the bytes of weights between files and memory.

Most of that time goes into touching new memory, which several threads do faster.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from passlab.core.errors import ModelError
from passlab.ops.facts import Array

ALIGNMENT = 64
_THREADS = min(4, os.cpu_count() or 1)
# NumPy asks for huge pages only for large arrays, so neighbouring weights share one of this size.
_SLAB_BYTES = 1 << 24

Opener = Callable[[], BinaryIO]


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Reader:
    """Hands out arrays at once, and fills them while the caller goes on parsing."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._jobs: list[Future[None]] = []
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self._room = np.empty(0, np.uint8)
        self._batch: dict[Opener, list[tuple[int, Array]]] = {}

    def watch(self, path: Path) -> Opener:
        """Returns what opens a file, which must not change before the reading is done."""
        self._stamps[path] = _stamp(path)
        return lambda: path.open("rb")

    def read(self, source: Opener, offset: int, size: int, file_size: int) -> Array:
        """Bytes that are there once `wait` has returned."""
        if size > len(self._room):
            self._submit()
            self._room = np.empty(max(size, min(_SLAB_BYTES, file_size - offset)), np.uint8)
        payload, self._room = self._room[:size], self._room[size + -size % ALIGNMENT :]
        self._batch.setdefault(source, []).append((offset, payload))
        return payload

    def _submit(self) -> None:
        self._jobs += [self._pool.submit(_fill, *job) for job in self._batch.items()]
        self._batch = {}

    def wait(self) -> None:
        self._submit()
        while self._jobs:
            self._jobs.pop().result()

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path.name} changed while it was being read")


def _fill(source: Opener, pieces: Sequence[tuple[int, Array]]) -> None:
    with source() as stream:
        for offset, payload in pieces:
            stream.seek(offset)
            stream.readinto(payload)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    """An error or an interrupt does not wait for the work that has yet to start."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def reading() -> Iterator[Reader]:
    with _threads() as pool:
        reader = Reader(pool)
        yield reader
        reader.wait()
    reader.check_unchanged()


def write(path: Path, chunks: Sequence[Any], contents: Callable[[Any], Any]) -> None:
    """Writes `contents(chunk)` for each chunk, which has as many bytes as the chunk's length."""

    def write_run(offset: int, run: Sequence[Any]) -> None:
        with path.open("r+b") as file:
            file.seek(offset)
            file.writelines(map(contents, run))

    runs: dict[int, list[Any]] = {}
    start = end = 0
    for chunk in chunks:
        start = end if end - start >= _SLAB_BYTES else start
        runs.setdefault(start, []).append(chunk)
        end += len(chunk)
    with path.open("wb") as file:
        if end and hasattr(os, "posix_fallocate"):  # Threads would take turns at growing the file.
            with contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, end)
    with _threads() as pool:
        list(pool.map(write_run, runs, runs.values()))
