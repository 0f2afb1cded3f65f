"""Rows on disk as they come, a line of JSON each, so that a killed sweep loses none."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from passlab.core.errors import PasslabError
from passlab.core.files import PathLike

_HEADER = json.dumps({"format": "passlab sweep", "version": 1}).encode() + b"\n"
Row = dict[str, Any]


class Journal:
    """`rows` has the latest row for each key."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self.rows: dict[str, Row] = {}
        self._file = file

    def add(self, row: Row) -> None:
        self.rows[row["key"]] = row
        if self._file is not None:
            self._file.write(json.dumps(row).encode() + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())


@contextlib.contextmanager
def opened(path: PathLike | None) -> Iterator[Journal]:
    """Reads a journal, or starts one. With no path, rows are kept only in memory."""
    if path is None:
        yield Journal()
        return
    target = Path(path).expanduser()
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(target.open("a+b"))
            stack.enter_context(filelock.FileLock(f"{target}.lock", timeout=0))
        except filelock.Timeout:
            raise PasslabError(f"Another sweep is writing to {target}.") from None
        except OSError as error:
            raise PasslabError(f"Cannot write {target}: {error.strerror}.") from error
        journal = Journal(file)
        journal.rows = _resume(file, target)
        yield journal


def _resume(file: BinaryIO, path: Path) -> dict[str, Row]:
    file.seek(0)
    start = file.readline(len(_HEADER) + 8)
    # git and editors on Windows add a byte order mark and carriage returns.
    start = start.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if not _HEADER.startswith(start):
        raise PasslabError(f"{path} is not a sweep of this version of passlab. Name another file.")
    *lines, unfinished = file.read().split(b"\n")
    try:
        rows = {row["key"]: row for row in map(json.loads, filter(bytes.strip, lines))}
    except (ValueError, KeyError, TypeError) as error:
        raise PasslabError(f"{path} is damaged: {error}.") from error
    file.truncate(file.tell() - len(unfinished))
    file.write(_HEADER[len(start) :])
    file.flush()
    return rows
