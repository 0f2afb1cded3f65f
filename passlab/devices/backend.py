"""ONNX's backend interface, for `onnx.backend.test` and for tools that are written against it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from passlab.core.errors import DeviceError, InputError, PasslabError
from passlab.devices.compiling import compile, open_device
from passlab.devices.program import Program
from passlab.ops.schema import LATEST_OPSET

_DEVICES = {"CPU": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}


def _device(name: str) -> str:
    if name.upper() not in _DEVICES:
        raise DeviceError(f"There is no device {name!r}. Choose from: {', '.join(_DEVICES)}.")
    return _DEVICES[name.upper()]


def _by_name(inputs: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if len(items) != len(names):
        raise InputError(f"The model takes {len(names)} inputs, but {len(items)} were given.")
    return dict(zip(names, items, strict=True))


class Prepared(base.BackendRep):
    def __init__(self, program: Program) -> None:
        self.program = program

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes a list or a dict of arrays. The results can be read by position and by name."""
        model = self.program.model
        results = self.program(_by_name(inputs, list(model.inputs)))
        names = [str(value.name) for value in model.ir.graph.outputs]
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))


class Backend(base.Backend):
    """Further keyword arguments go to `passlab.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            open_device(_device(device))
        except DeviceError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device, **options)
        except PasslabError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        # ONNX's test runner passes its tolerances along.
        own = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return Prepared(compile(model, device=_device(device), **own))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        given = _by_name(inputs, [name for name in node.input if name])
        arrays = {name: np.asarray(x) for name, x in given.items()}
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = options.pop("opset_version", 1 if node.domain else LATEST_OPSET)
        opsets = {"": LATEST_OPSET, node.domain: version}
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
        )
        return cls.prepare(model, device, **options).run(arrays)


supports_device = Backend.supports_device
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
