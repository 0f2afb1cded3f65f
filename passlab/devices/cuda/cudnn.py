"""Convolutions through cuDNN's graph interface."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from passlab.kernels.convolution import ConvLaunch
from passlab.kernels.memory import View
from passlab.kernels.steps import Unsupported
from passlab.ops import dtypes

_TYPE_NAMES = {dtypes.FLOAT32: "FLOAT", dtypes.FLOAT16: "HALF", dtypes.BFLOAT16: "BFLOAT16"}


def describe(cudnn: Any, conv: ConvLaunch, **where: Any) -> tuple[Any, list[tuple[Any, View]]]:
    """The graph of a convolution, and the view behind each of its tensors. It needs no GPU."""
    stored, wide = getattr(cudnn.data_type, _TYPE_NAMES[conv.out.dtype]), cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=stored, intermediate_data_type=wide, compute_data_type=wide, **where
    )
    tensors = []

    def tensor(view: View) -> Any:
        made = graph.tensor(dim=list(view.shape), stride=list(view.strides), data_type=stored)
        tensors.append((made, view))
        return made

    y = graph.conv_fprop(
        image=tensor(conv.x),
        weight=tensor(conv.w),
        pre_padding=[sweep.before for sweep in conv.sweeps],
        post_padding=[sweep.after for sweep in conv.sweeps],
        stride=[sweep.stride for sweep in conv.sweeps],
        dilation=[sweep.dilation for sweep in conv.sweeps],
    )
    if conv.residual is not None:  # cuDNN's fused engines expect the residual before the bias.
        y = graph.add(a=y, b=tensor(conv.residual))
    if conv.bias is not None:
        y = graph.bias(input=y, bias=tensor(conv.bias))
    if conv.activation:
        y = graph.relu(input=y)
    y.set_output(True).set_data_type(stored)
    y.set_dim(list(conv.out.shape)).set_stride(list(conv.out.strides))
    graph.validate()
    graph.build_operation_graph()
    return graph, [*tensors, (y, conv.out)]


class Cudnn:
    def __init__(self, cudnn: Any, stream: int) -> None:
        self._cudnn = cudnn
        try:
            self._handle = cudnn.create_handle()
        except RuntimeError as error:
            raise Unsupported(f"cuDNN does not start: {error}") from error
        weakref.finalize(self, cudnn.destroy_handle, self._handle).atexit = False
        cudnn.set_stream(handle=self._handle, stream=stream)

    def prepare(
        self,
        conv: ConvLaunch,
        pointer: Callable[[View], int],
        tf32: bool,
        reserve: Callable[[int], Callable[[], int]],
    ) -> Callable[[], None]:
        """Returns what enqueues the convolution. Raises Unsupported if there is no engine.

        `reserve(bytes)` returns a function that gives the workspace's address when it is needed.
        """
        cudnn = self._cudnn
        try:
            graph, tensors = describe(cudnn, conv, handle=self._handle)
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            if conv.out.dtype == dtypes.FLOAT32 and not tf32:
                # Tensor cores would round float32 operands to TF32.
                notes = cudnn.numerical_note
                graph.deselect_numeric_notes([notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS])
            graph.check_support()
            graph.build_plans()
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
            raise Unsupported(f"it has no engine: {str(error).strip()[:200]}") from error
        workspace = reserve(graph.get_workspace_size())
        addresses = {tensor: pointer(view) for tensor, view in tensors}
        return lambda: graph.execute(addresses, workspace(), handle=self._handle)
