"""ONNX Runtime on the CPU: an independent oracle, and a yardstick."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from passlab.core.errors import DeviceError, import_extra
from passlab.devices.device import Arrays
from passlab.graph.model import ModelLike, load

_SMALL_BYTES = 1 << 22


class OnnxRuntime:
    """Runs a model as it is written, or with ONNX Runtime's own optimizer on.

    A session that is `brief` opens several times as fast, and each of its runs is a little slower.
    """

    def __init__(self, model: ModelLike, optimizer: bool = False, brief: bool = False) -> None:
        ort = import_extra("onnxruntime", "lab", "Running on ONNX Runtime")
        self.model, self.optimizer = load(model), optimizer
        self.name = (
            f"ONNX Runtime {ort.__version__} (CPU, optimizer {'on' if optimizer else 'off'})"
        )
        options = ort.SessionOptions()
        options.log_severity_level = 4
        # Idle threads that spin would take the cores from whatever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimizer:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if brief:
            options.add_session_config_entry("session.disable_prepacking", "1")
        with contextlib.ExitStack() as stack:
            source: bytes | Path
            if self.model.weight_bytes <= _SMALL_BYTES:
                source = self.model.to_onnx().SerializeToString()
            else:  # A file spares copies in memory. External data are mapped, and not even read.
                folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                source = Path(stack.enter_context(folder), "model.onnx")
                self.model.save(source, external_data=brief or None)
            try:
                self._session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
            except Exception as error:  # Its errors have no common base.
                cause = re.sub("Load model from .*? failed:", "", str(error))
                name = self.model.name
                raise DeviceError(f"ONNX Runtime cannot load {name!r}: {cause}") from error

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        try:
            results = self._session.run(None, dict(inputs))
        except Exception as error:
            raise DeviceError(f"ONNX Runtime cannot run {self.model.name!r}: {error}") from error
        return dict(zip((each.name for each in self._session.get_outputs()), results, strict=True))
