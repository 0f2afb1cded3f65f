"""The cuDNN frontend, computed with NumPy from the dimensions, strides and pointers that it gets.

Where the real frontend is installed, it builds and validates every graph too.
"""

import enum
import functools
import types

import ml_dtypes
import numpy as np

from passlab.devices.cuda.driver import load_cudnn
from passlab.kernels.steps import Unsupported
from tests.emulator.cublaslt import to_tf32

DataType = enum.Enum("DataType", {"FLOAT": "f4", "HALF": "f2", "BFLOAT16": ml_dtypes.bfloat16})


@functools.cache
def real_frontend():
    try:
        return load_cudnn()
    except (Unsupported, ImportError):
        return None


def _real(argument):
    if isinstance(argument, DataType):
        return getattr(real_frontend().data_type, argument.name)
    return argument.real if isinstance(argument, Tensor) else argument


def _mirror(target, method, *args, **kwargs):
    """Makes the same call on the real frontend's object, if there is one."""
    if target is not None:
        keywords = {name: _real(value) for name, value in kwargs.items()}
        return getattr(target, method)(*map(_real, args), **keywords)
    return None


class Tensor:
    def __init__(self, real, compute=None, **properties):
        self.real, self.compute, self.output = real, compute, False
        vars(self).update(properties)

    def __getattr__(self, name):
        if name not in ("set_output", "set_data_type", "set_dim", "set_stride"):
            raise AttributeError(name)

        def setter(value):
            _mirror(self.real, name, value)
            setattr(self, name.removeprefix("set_"), value)
            return self

        return setter


def _convolve(x, w, pre_padding, post_padding, stride, dilation):
    """A product for each tap, which is not how passlab's own array code does it."""
    x = np.pad(x, [(0, 0), (0, 0), *zip(pre_padding, post_padding, strict=True)])
    groups = x.shape[1] // w.shape[1]
    sizes = zip(x.shape[2:], w.shape[2:], stride, dilation, strict=True)
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in sizes]
    y = 0
    for tap in np.ndindex(w.shape[2:]):
        steps = zip(tap, dilation, stride, counts, strict=True)
        seen = x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps))]
        filters = np.ascontiguousarray(w[(..., *tap)]).reshape(groups, -1, w.shape[1])
        y = y + filters @ seen.reshape(len(x), groups, w.shape[1], -1)
    return y.reshape(len(x), len(w), *counts)


def _attend(q, k, v, bias, attn_scale, use_causal_mask, generate_stats):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * attn_scale + (0 if bias is None else bias)
    if use_causal_mask:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(np.exp(scores - scores.max(3, keepdims=True)))
    return weights / np.maximum(weights.sum(3, keepdims=True), 1) @ v


class Graph:
    STAGES = ("validate", "build_operation_graph", "create_execution_plans", "check_support")

    def __init__(self, library, handle, **data_types):
        assert handle in library.streams and data_types["compute_data_type"] is DataType.FLOAT
        self.library, self.tensors, self.done, self.built = library, [], [], set()
        self.real = _mirror(real_frontend(), "pygraph", sm_version=90, **data_types)
        self.uses_tf32 = data_types["io_data_type"] is DataType.FLOAT

    def tensor(self, **properties):
        self.tensors.append(Tensor(_mirror(self.real, "tensor", **properties), **properties))
        return self.tensors[-1]

    def _operation(self, name, function, arguments):
        def compute(values):
            given = {k: values[v] if isinstance(v, Tensor) else v for k, v in arguments.items()}
            return function(**given)

        self.tensors.append(Tensor(_mirror(self.real, name, **arguments), compute))
        return self.tensors[-1]

    def conv_fprop(self, **arguments):
        def convolve(image, weight, **geometry):
            rounded = to_tf32 if self.uses_tf32 else np.asarray
            return _convolve(rounded(image), rounded(weight), **geometry)

        return self._operation("conv_fprop", convolve, arguments)

    def sdpa(self, **arguments):
        assert arguments["q"].data_type is not DataType.FLOAT and arguments["q"].stride[3] == 1
        assert type(arguments["attn_scale"]) is float
        y = self._operation("sdpa", _attend, arguments)
        y.real = y.real and y.real[0]
        return y, None

    def add(self, **arguments):
        return self._operation("add", lambda a, b: a + b, arguments)

    def bias(self, **arguments):
        return self._operation("bias", lambda input, bias: input + bias, arguments)

    def relu(self, **arguments):
        return self._operation("relu", lambda input: np.maximum(input, 0), arguments)

    def __getattr__(self, stage):
        if stage not in self.STAGES:
            raise AttributeError(stage)
        if stage in self.STAGES[:2]:  # The later ones need a GPU.
            _mirror(self.real, stage)
        return lambda *_: self.done.append(stage)

    def deselect_numeric_notes(self, notes):
        assert self.done[-1] == "create_execution_plans"
        self.uses_tf32 &= "TENSOR_CORE" not in notes

    def get_execution_plan_count(self):
        return 2

    def build_plan_at_index(self, index):
        assert tuple(self.done) == self.STAGES
        operations = sum(tensor.compute is not None for tensor in self.tensors)
        if index == 0 or operations > self.library.longest_graph:  # The first is always barred.
            raise self.library.cudnnGraphNotSupportedError("No valid engine configs")
        self.built.add(index)

    def get_workspace_size_plan_at_index(self, index):
        return 1000 * len(self.tensors)

    def execute_plan_at_index(self, pointers, workspace, index, handle):
        emulator = self.library.emulator
        assert index in self.built and type(workspace) is int
        assert all(type(pointer) is int and pointer % 16 == 0 for pointer in pointers.values())

        def array(tensor):
            dtype = tensor.data_type.value
            return emulator.strided(pointers[tensor], dtype, tensor.dim, tensor.stride)

        def run():
            self.library.calls += 1
            emulator.memory(workspace, self.get_workspace_size_plan_at_index(index))
            values = {}
            for tensor in self.tensors:
                compute = tensor.compute
                values[tensor] = compute(values) if compute else array(tensor).astype(np.float32)
                if tensor.output:
                    assert list(values[tensor].shape) == tensor.dim
                    others = (array(other) for other in pointers if other is not tensor)
                    assert not any(np.may_share_memory(array(tensor), x) for x in others)
                    array(tensor)[...] = values[tensor]

        emulator.enqueue(self.library.streams[handle], run)


class Cudnn:
    data_type = DataType
    heur_mode = types.SimpleNamespace(A="A", FALLBACK="FALLBACK")
    numerical_note = types.SimpleNamespace(
        TENSOR_CORE="TENSOR_CORE", DOWN_CONVERT_INPUTS="DOWN_CONVERT_INPUTS"
    )

    class cudnnGraphNotSupportedError(Exception):
        pass

    def __init__(self, emulator):
        self.emulator, self.streams, self.calls = emulator, {}, 0
        self.longest_graph = 4  # Lower it to have graphs of more operations refused.

    def create_handle(self):
        self.streams[handle := 0xCD + len(self.streams)] = None
        return handle

    def backend_version(self):
        return 91900

    def destroy_handle(self, handle):
        pass

    def set_stream(self, handle, stream):
        self.streams[handle] = stream

    def pygraph(self, **arguments):
        return Graph(self, **arguments)
