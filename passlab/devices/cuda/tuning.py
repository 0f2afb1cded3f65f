"""Settles how each step runs on this GPU: the fastest candidate among those that are right."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import passlab
from passlab.core.errors import PasslabError
from passlab.core.files import cache_folder, write_text
from passlab.devices.cuda.binding import Binder, Candidate, microseconds
from passlab.devices.cuda.checking import Probe
from passlab.devices.cuda.driver import Action
from passlab.kernels import generation, registry
from passlab.kernels.steps import Step, Unsupported
from passlab.ops import Kind

_CACHE_VERSION = 1
# A smaller kernel takes as long as its launch does, whatever its shape.
_TUNED_ELEMENTS = 1 << 20

Verdict = int | str  # The number of the best option, or why none will do.


class _Option(NamedTuple):
    launches: list[Any]
    build: Candidate


def _read(key: str) -> Verdict | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((cache_folder("tuning", create=False) / key).read_bytes())
        if stored["version"] == _CACHE_VERSION and isinstance(stored["verdict"], int | str):
            return stored["verdict"]
    return None


def _write(key: str, verdict: Verdict) -> None:
    with contextlib.suppress(PasslabError):
        text = json.dumps({"version": _CACHE_VERSION, "verdict": verdict})
        write_text(cache_folder("tuning") / key, text)


class Tuner:
    """With `examine`, candidates are run, checked and timed. Otherwise a step takes the verdict
    on file, or else the library's first choice, unless that library is in `distrusted`."""

    def __init__(
        self, binder: Binder, distrusted: dict[str, str], examine: bool, autotune: bool
    ) -> None:
        self._binder, self._distrusted = binder, distrusted
        self._examine, self._autotune = examine, autotune
        self._verdicts: dict[str, Verdict | None] = {}
        self._probes: dict[str, Probe | None] = {}

    def settle(self, steps: Sequence[Step]) -> list[Action]:
        from tqdm.auto import tqdm

        launches = [launch for step in steps for launch in step.launches]
        for step in steps if self._examine else ():
            with contextlib.suppress(Unsupported):
                if self._is_open(step) and (probe := self._probe(step)):
                    launches += [probe.launch, *(k for each in self._shapes(step) for k in each)]
        self._binder.tools.compile(launches)  # All at once, and so in parallel.
        shown = tqdm(
            steps,
            "Tuning",
            unit="step",
            delay=1,
            leave=False,
            disable=None if self._probes else True,
        )
        return [self._action(step) for step in shown]

    def _key(self, step: Step) -> str:
        binder = self._binder
        machine = binder.driver.name, binder.driver.versions, passlab.__version__
        settings = binder.precision, self._autotune, binder.library_version(step.launches[0])
        return hashlib.sha256(
            repr((machine, settings, step.implementation, step.signature())).encode()
        ).hexdigest()[:32]

    def _has_shapes(self, step: Step) -> bool:
        reduces = any(each.operator and each.operator.kind is Kind.ROWS for each in step.operations)
        is_large = max(view.size for view in step.views) >= _TUNED_ELEMENTS
        return self._autotune and step.implementation == "generated" and reduces and is_large

    def _shapes(self, step: Step) -> list[list[Any]]:
        """The step's launches, and for a large reduction others with fewer threads to a row."""
        variants = [step.launches]
        if self._has_shapes(step):
            variants += [generation.kernels_for(step, share) for share in (2, 4, 8)]
        return list({getattr(each[0], "name", ""): each for each in variants}.values())

    def _is_open(self, step: Step) -> bool:
        """Whether there is something to decide that has not been decided before."""
        if step.is_plain and not self._has_shapes(step):
            return False
        key = self._key(step)
        if key not in self._verdicts:
            self._verdicts[key] = _read(key)
        return self._verdicts[key] is None

    def _probe(self, step: Step) -> Probe | None:
        key = self._key(step)
        if key not in self._probes:
            self._probes[key] = None
            with contextlib.suppress(Unsupported):
                self._probes[key] = Probe(step) if len(step.outputs) == 1 else None
        return self._probes[key]

    def _options(self, step: Step, stream: int) -> list[_Option]:
        return [
            _Option(launches, candidate)
            for launches in self._shapes(step)
            for candidate in self._binder.candidates(launches, stream)
        ]

    def _verdict(self, step: Step) -> Verdict:
        if step.is_plain and not self._has_shapes(step):
            return 0
        if not self._is_open(step):
            return self._verdicts[self._key(step)] or 0
        probe = self._probe(step) if self._examine else None
        if probe is None:
            return self._distrusted.get(step.implementation, 0)
        probe.fill_inputs(self._binder)
        options, times, reason = self._options(probe.step, 0), {}, ""
        for number, option in enumerate(options):
            try:
                action = option.build()
            except Unsupported as unsupported:
                reason = reason or str(unsupported)
                continue
            if complaint := probe.disagreement(action, self._binder):
                reason = complaint
                continue
            alone = len(options) == 1 or not self._autotune
            times[number] = 0 if alone else microseconds(self._binder.driver, action)
            if alone:
                break
        key, failed = self._key(step), 0 if step.is_plain else reason
        verdict = self._verdicts[key] = min(times, key=times.__getitem__) if times else failed
        _write(key, verdict)
        return verdict

    def _action(self, step: Step) -> Action:
        """Where a library refuses a step or gets it wrong, the next implementation takes it."""
        while True:
            try:
                verdict = self._verdict(step)
                if isinstance(verdict, str):
                    if "differs" in verdict:
                        self._distrusted[step.implementation] = f"{verdict} at other shapes"
                    raise Unsupported(verdict)
                return self._first_built(step, self._options(step, step.stream)[verdict:])
            except Unsupported as unsupported:
                step.passed_over[step.implementation] = str(unsupported)
                registry.choose(step, "cuda")

    def _first_built(self, step: Step, options: Sequence[_Option]) -> Action:
        for option in options:
            with contextlib.suppress(Unsupported):
                action, step.launches = option.build(), option.launches
                return action
        raise Unsupported("none of its algorithms can be built")
