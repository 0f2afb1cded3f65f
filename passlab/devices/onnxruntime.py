"""ONNX Runtime on the CPU: an independent oracle, and a yardstick."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from passlab.core.errors import DeviceError, import_extra
from passlab.devices.device import Arrays
from passlab.graph.model import ModelLike, load


class OnnxRuntime:
    """Runs a model as it is written, or with ONNX Runtime's own optimizer on."""

    def __init__(self, model: ModelLike, optimizer: bool = False) -> None:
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
        # A file spares a second copy in memory, and has no limit of 2 GB.
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        path = Path(self._folder.name, "model.onnx")
        self.model.save(path)
        try:
            self._session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no common base.
            cause = str(error).replace(str(path), "the model")
            raise DeviceError(f"ONNX Runtime cannot load {self.model.name!r}: {cause}") from error
        finally:
            self._folder.cleanup()

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        try:
            results = self._session.run(None, dict(inputs))
        except Exception as error:
            raise DeviceError(f"ONNX Runtime cannot run {self.model.name!r}: {error}") from error
        return dict(zip((each.name for each in self._session.get_outputs()), results, strict=True))
