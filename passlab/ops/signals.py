"""Fourier transforms."""

from __future__ import annotations

from typing import Any

from passlab.core import dims
from passlab.ops.base import Operator, scalar
from passlab.ops.facts import Array, Fact


class STFT(Operator):
    """PyTorch leaves out the last axis of a real signal, and ONNX Runtime accepts that."""

    frame_step: Any
    frame_length: Any = None
    onesided: int

    def _frame(self, signal: Any, window: Any) -> tuple[Any, Any]:
        """The length of a frame, and how many of its frequencies are kept."""
        length = scalar(self.frame_length) or (window.shape[0] if window else signal.shape[1])
        return length, dims.floor_divide(length + 2, 2) if self.onesided else length

    def infer(self, signal: Fact, window: Any = None) -> Fact:
        length, frequencies = self._frame(signal, window)
        step = scalar(self.frame_step)
        frames = dims.floor_divide(signal.shape[1] - length + step, step)
        if dims.less(frames, 1):
            raise ValueError(f"a frame of {length} does not fit into {signal}")
        return Fact(signal.dtype, (signal.shape[0], frames, frequencies, 2))

    def array(self, xp: Any, signal: Array, window: Array = None) -> Array:
        length, frequencies = self._frame(signal, None if window is None else Fact.of(window))
        if signal.ndim == 3:
            signal = (
                signal[..., 0] + 1j * signal[..., 1] if signal.shape[2] == 2 else signal[..., 0]
            )
        frames = xp.windows(signal, [length])[:, :: scalar(self.frame_step)]
        spectrum = xp.fft.fft(frames if window is None else frames * window)[..., :frequencies]
        return xp.stack([spectrum.real, spectrum.imag], axis=-1)
