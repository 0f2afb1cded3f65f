"""The safety net: compares a library call or tuned kernel with the operators' own array code."""

from __future__ import annotations

import math

import numpy as np

from passlab.devices.cuda.binding import Binder
from passlab.devices.cuda.driver import Action
from passlab.devices.cuda.memory import upload
from passlab.kernels.generation import KernelLaunch, generate
from passlab.kernels.memory import Buffer, Role, View
from passlab.kernels.steps import Step
from passlab.kernels.tracing import Traced, Tracer
from passlab.ops import dtypes

_SAMPLES = 1024
_NOISE_PERIOD = 65521  # A prime, so that the noise lines up with no stride.
_NAN_BYTE = 0xFF
# The relative L2 error of one step. That for float32 is below what TF32 would cause.
_TOLERANCES = {dtypes.FLOAT32: 5e-5, dtypes.FLOAT16: 1e-2, dtypes.BFLOAT16: 4e-2}
_TF32_TOLERANCE = 5e-3


class Probe:
    """One kernel that computes a sample of a step's result the plain way, and beside it reads what
    the candidate wrote there. A sample keeps this quick even where the plain way is slow."""

    def __init__(self, step: Step) -> None:
        self.step = step
        ((value, self._out),) = step.outputs.items()
        out, rng = self._out, np.random.default_rng(0)
        # Tiles go wrong at their edges, so first and last positions are drawn often.
        draws = [rng.uniform(-0.15 * size, 1.15 * size, _SAMPLES) for size in out.shape]
        at = [np.clip(x, 0, n - 1).astype(np.int32) for x, n in zip(draws, out.shape, strict=True)]
        shape = (2, _SAMPLES)
        room = np.zeros(shape)
        buffer = Buffer("probe", room.nbytes, Role.WEIGHT, source=room, dtype=room.dtype)
        self._sampled = View(buffer, room.dtype, shape, (_SAMPLES, 1))

        def formula(xp: Tracer) -> Traced:
            plain = step.compute(xp, {v: xp.load(view) for v, view in step.inputs.items()})[value]
            index = [xp.asarray(positions) for positions in at]
            want, got = (
                (xp.gather(x, index, 0) if index else x).astype(dtypes.FLOAT64)
                for x in (xp.broadcast_to(plain, out.shape), xp.load(out))
            )
            return xp.broadcast_to(xp.where(xp.arange(2).reshape((2, 1)) == 0, want, got), shape)

        views = [*step.inputs.values(), out]
        self.launch: KernelLaunch = generate(
            "probe", formula, self._sampled, views, step.fault_flag
        )

    def fill_inputs(self, binder: Binder) -> None:
        """Seeded noise. Wide integers are zeros, which are valid as indices."""
        rng = np.random.default_rng(0)
        for view in self.step.inputs.values():
            if view.buffer.role is Role.ARENA and view.size:
                noise = rng.normal(size=_NOISE_PERIOD)
                if view.dtype not in dtypes.FLOATS:
                    noise = (noise * 40).astype(np.int64) if view.dtype.itemsize == 1 else noise * 0
                count = view.buffer.nbytes // view.dtype.itemsize
                contents = np.resize(noise.astype(view.dtype), count)
                upload(binder.driver, binder.memory.start(view.buffer), contents)

    def disagreement(self, action: Action, binder: Binder) -> str | None:
        """Runs a candidate. Says how far off it is, or None if it agrees."""
        buffer = self._out.buffer
        binder.driver.fill(binder.memory.start(buffer), _NAN_BYTE, buffer.nbytes)
        action()
        binder.candidates([self.launch], 0)[0]()()
        want, got = binder.memory.read(self._sampled)
        finite = np.isfinite(want)
        difference = float(np.linalg.norm(got[finite] - want[finite]))
        error = difference / max(float(np.linalg.norm(want[finite])), 1e-30)
        tolerance = max(_TOLERANCES.get(view.dtype, 0) for view in self.step.views)
        if tolerance and binder.precision == "tf32":
            tolerance = max(tolerance, _TF32_TOLERANCE)
        if error <= max(tolerance, 1e-12):
            return None
        amount = f"by {error:.2g}" if math.isfinite(error) else "and is not finite"
        return f"its result differs from the plain implementation's {amount}"
