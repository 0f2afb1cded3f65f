"""Writing files safely, and where caches live."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from passlab.core.errors import OutputError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` once the block has succeeded."""
    target = Path(path).expanduser()
    scratch = target.parent / f".passlab-{secrets.token_hex(6)}.tmp"
    try:
        yield scratch
        if target.is_file():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise OutputError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def cache_folder(name: str, *, create: bool = True) -> Path:
    """A folder under `PASSLAB_CACHE`, or else under the user's cache folder."""
    import platformdirs

    root = os.environ.get("PASSLAB_CACHE") or platformdirs.user_cache_dir("passlab")
    folder = Path(root).expanduser() / name
    if create:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OutputError(f"Cannot write to {folder}. Set PASSLAB_CACHE to a writable folder.")
    return folder


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot create {folder}: {error.strerror}.") from error
    return folder


def write_text(path: PathLike, text: str) -> None:
    """A name from a damaged model may hold a lone surrogate, which becomes a question mark."""
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode(errors="replace"))
