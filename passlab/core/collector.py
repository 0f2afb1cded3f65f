"""When Python's cycle collector runs.

Graphs are full of cycles, so only it can free them. It goes by the number of objects, and knows
nothing of the weights and arenas that hang from them.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator

# Touching this much new memory takes about as long as a collection.
_WORTH_COLLECTING = 1 << 25
_dropped_bytes: list[int] = []


def holds(owner: object, nbytes: Callable[[], int]) -> None:
    """Notes how much memory only a collection can free once `owner` has been dropped."""
    weakref.finalize(owner, lambda: _dropped_bytes.append(nbytes())).atexit = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The collector would walk the whole graph again and again while it is being built."""
    was_enabled = gc.isenabled()
    if was_enabled:
        _dropped_bytes[:] = [total := sum(_dropped_bytes)]
        if total >= _WORTH_COLLECTING:
            gc.collect()
            _dropped_bytes.clear()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
