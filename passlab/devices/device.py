"""What a Program needs from a device."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from passlab.core.errors import DeviceError, InputError, PasslabError, in_brief
from passlab.kernels.memory import Buffer
from passlab.kernels.registry import scratch_bytes
from passlab.ops.facts import Array
from passlab.ops.namespace import NUMPY
from passlab.planner.plan import Plan

Arrays = dict[str, Array]

_ALWAYS_FITS_BYTES = 1 << 20


class Executable:
    """A plan with its memory, ready to run."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def run(self, inputs: Mapping[str, Array], on_device: bool) -> Arrays:
        """Returns new arrays, on the device if `on_device` and else on the host."""
        raise NotImplementedError

    def replay(self) -> None:
        """Runs the steps again on the latest inputs, and copies nothing in or out."""
        raise NotImplementedError

    def finish_building(self) -> None:
        """Waits for whatever is still being compiled in the background."""

    def close(self) -> None:
        """Cancels whatever is still being compiled in the background."""

    def step_microseconds(self) -> list[float]:
        """The time of each step alone, on the latest inputs."""
        raise NotImplementedError


class Stored:
    """A weight on a device. It keeps its source alive, whose address is its key."""

    def __init__(self, buffer: Buffer, memory: Any) -> None:
        self.source, self.memory = buffer.source, memory


class Device:
    kind: str
    name: str
    xp: Any = NUMPY
    copies_weights = False

    def __init__(self) -> None:
        self._weights: weakref.WeakValueDictionary[Hashable, Stored] = weakref.WeakValueDictionary()

    def load(self, plan: Plan) -> Executable:
        raise NotImplementedError

    def free_bytes(self) -> int:
        import psutil

        return int(psutil.virtual_memory().available)

    def check_fits(self, plan: Plan) -> None:
        """Refuses a plan before any of its memory is allocated."""
        weights = sum(b.nbytes for key, b in plan.weights().items() if key not in self._weights)
        arena = plan.memory.arena_bytes + max(
            (scratch_bytes(s.launches) for s in plan.steps), default=0
        )
        weights = weights if self.copies_weights else 0
        if arena + weights > _ALWAYS_FITS_BYTES and arena + weights > (free := self.free_bytes()):
            raise DeviceError(
                f"The program needs {(arena + weights) / 1e6:,.0f} MB ({arena / 1e6:,.0f} for "
                f"activations and {weights / 1e6:,.0f} for weights), but {self.name} has "
                f"{free / 1e6:,.0f} MB free. Use smaller inputs or a lower precision."
            )

    def store(self, contents: Array) -> Any:
        """Moves a contiguous host array to the device."""
        raise NotImplementedError

    def weight(self, buffer: Buffer) -> Stored:
        """A weight is stored once, for as long as the plan for any shape holds it."""
        stored = self._weights.get(buffer.key)
        if stored is None:
            stored = self._weights[buffer.key] = Stored(buffer, self.store(buffer.contents()))
        return stored

    def is_on_device(self, array: Any) -> bool:
        return False

    def accept(self, array: Any) -> Array:
        """An input as an array that `Executable.run` takes."""
        is_foreign = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)
        return np.from_dlpack(array) if is_foreign else np.asarray(array)

    def to_host(self, array: Any) -> Any:
        return array

    def to_device(self, array: Any) -> Any:
        return array

    def milliseconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e3


def bad_index(where: str) -> InputError:
    return InputError(f"An index is out of range in {where}. Check ids and other index inputs.")


@contextlib.contextmanager
def naming(describe: Callable[[], str]) -> Iterator[None]:
    """Says at which node array code failed."""
    try:
        yield
    except PasslabError:
        raise
    except IndexError as error:
        raise bad_index(describe()) from error
    except Exception as error:
        raise DeviceError(f"Cannot run {describe()}: {in_brief(error)}") from error
