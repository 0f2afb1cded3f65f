"""Convolutions and attention through cuDNN's graph interface."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from passlab.devices.cuda.driver import Action
from passlab.kernels.attention import AttentionLaunch
from passlab.kernels.convolution import ConvLaunch
from passlab.kernels.memory import View
from passlab.kernels.steps import Unsupported
from passlab.ops import dtypes

_TYPE_NAMES = {dtypes.FLOAT32: "FLOAT", dtypes.FLOAT16: "HALF", dtypes.BFLOAT16: "BFLOAT16"}
# Building an engine may compile a kernel, so only the likeliest few are timed.
_ENGINES = 3

Launch = ConvLaunch | AttentionLaunch
Declare = Callable[[View], Any]


def _convolution(graph: Any, conv: ConvLaunch, tensor: Declare) -> Any:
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
    return graph.relu(input=y) if conv.activation else y


def _attention(graph: Any, launch: AttentionLaunch, tensor: Declare) -> Any:
    y, _ = graph.sdpa(
        q=tensor(launch.q),
        k=tensor(launch.k),
        v=tensor(launch.v),
        bias=launch.mask and tensor(launch.mask),
        attn_scale=float(launch.scale),
        use_causal_mask=launch.causal,
        generate_stats=False,
    )
    return y


def describe(cudnn: Any, launch: Launch, handle: int) -> tuple[Any, list[tuple[Any, View]]]:
    """A validated graph, and the view behind each of its tensors."""
    out = launch.out
    stored, wide = getattr(cudnn.data_type, _TYPE_NAMES[out.dtype]), cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=stored, intermediate_data_type=wide, compute_data_type=wide, handle=handle
    )
    tensors = []

    def tensor(view: View) -> Any:
        made = graph.tensor(dim=list(view.shape), stride=list(view.strides), data_type=stored)
        tensors.append((made, view))
        return made

    if isinstance(launch, ConvLaunch):
        y = _convolution(graph, launch, tensor)
    else:
        y = _attention(graph, launch, tensor)
    y.set_output(True).set_data_type(stored).set_dim(list(out.shape)).set_stride(list(out.strides))
    graph.validate()
    graph.build_operation_graph()
    return graph, [*tensors, (y, out)]


class Cudnn:
    """A handle, which is bound to one stream."""

    def __init__(self, cudnn: Any, stream: int) -> None:
        self._cudnn = cudnn
        with self._refusals("cuDNN does not start"):
            self._handle = cudnn.create_handle()
        weakref.finalize(self, cudnn.destroy_handle, self._handle).atexit = False
        cudnn.set_stream(handle=self._handle, stream=stream)
        self.version = f"cuDNN {cudnn.backend_version()}"

    @contextlib.contextmanager
    def _refusals(self, summary: str) -> Iterator[None]:
        try:
            yield
        except (self._cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            raise Unsupported(f"{summary}: {' '.join(str(error).split())[:200]}") from error

    def candidates(
        self,
        launch: Launch,
        pointer: Callable[[View], int],
        workspace: Callable[[int], int],
        tf32: bool,
    ) -> list[Callable[[], Action]]:
        """One for each of the first engines that can be built."""
        cudnn, handle = self._cudnn, self._handle
        with self._refusals("it has no engine"):
            graph, tensors = describe(cudnn, launch, handle)
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            if launch.out.dtype == dtypes.FLOAT32 and not tf32:
                # Tensor cores would round float32 operands to TF32.
                notes = cudnn.numerical_note
                graph.deselect_numeric_notes([notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS])
            graph.check_support()
        addresses = {tensor: pointer(view) for tensor, view in tensors}
        untried = iter(range(graph.get_execution_plan_count()))
        built: list[int] = []

        def build(rank: int) -> Action:
            while len(built) <= rank:
                if (index := next(untried, None)) is None:
                    raise Unsupported("it has no engine that can be built")
                with contextlib.suppress(Unsupported), self._refusals(""):
                    graph.build_plan_at_index(index)
                    built.append(index)
            scratch = workspace(graph.get_workspace_size_plan_at_index(built[rank]))
            run = graph.execute_plan_at_index
            return functools.partial(run, addresses, scratch, built[rank], handle=handle)

        return [functools.partial(build, rank) for rank in range(_ENGINES)]
