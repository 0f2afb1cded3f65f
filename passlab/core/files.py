"""Writing files safely, and where caches live."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from passlab.core.errors import PasslabError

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
        raise PasslabError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def cache_folder(name: str) -> Path:
    """A folder under `PASSLAB_CACHE`, or else under the user's cache folder."""
    import platformdirs

    folder = Path(os.environ.get("PASSLAB_CACHE") or platformdirs.user_cache_dir("passlab")) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PasslabError(
            f"Cannot create {folder}: {error.strerror}. Set PASSLAB_CACHE to a writable folder."
        ) from error
    return folder
