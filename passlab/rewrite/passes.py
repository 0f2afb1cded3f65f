"""The Pass, and the ways to make one out of a function or another library's pass."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, overload

import onnx
import onnx_ir as ir

from passlab.core import hooks
from passlab.core.errors import PasslabError, unknown_name
from passlab.graph.model import Model, ModelLike, load
from passlab.rewrite.config import KNOWN_NAMES, name_of
from passlab.rewrite.rewriter import Rewriter

if TYPE_CHECKING:
    from passlab.rewrite.run import Run

# The options for a run of our own, which the user's environment is not meant for.
UNOBSERVED = {"profile": False, "dump_svg": False, "dump_onnx": False}


class Pass:
    """A step that may change a graph. Subclass it, and write `apply`, for a pass with options.

    The name is the class's in snake case, unless it sets one.
    """

    name: str
    enabled_by_default = True
    needs_static_shapes = False
    # On a model of an older opset it could do nothing, and is skipped.
    needs_opset = 0
    # A promise not to change the IR behind the editor's back, which saves looking for such changes.
    uses_editor_only = False
    # The relative error that a lossy pass may cause. Verification allows for it.
    tolerance = 0.0
    # Whether it is meant to change what the model takes or gives. Verification steps over it.
    changes_interface = False
    is_group = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        KNOWN_NAMES.add(cls.name)

    def _take_name(self, name: str) -> None:
        self.name = name
        KNOWN_NAMES.add(name)

    def apply(self, graph: Rewriter) -> None:
        raise NotImplementedError("a subclass of Pass must define `apply(self, graph)`")

    def members(self) -> Iterator[tuple[Pass, bool]]:
        """The passes directly inside this one, each with whether it is enabled by default."""
        return iter(())

    def snapshot(self) -> Pass:
        """This pass as it is now, safe from later changes to its members and config."""
        return self

    def run(self, model: ModelLike, **options: Any) -> Run:
        """Runs this pass alone on a copy of a model. Takes the options of `Manager.run`."""
        from passlab.rewrite.manager import Manager

        manager = Manager(self.name, [self])
        manager.config.enable(self)
        return manager.run(model, **options)

    @property
    def summary(self) -> str:
        """The first paragraph of the docstring."""
        return " ".join(inspect.cleandoc(self.__doc__ or "").split("\n\n")[0].split())

    def __repr__(self) -> str:
        return f"Pass {self.name!r}: {self.summary}".removesuffix(": ")


class FunctionPass(Pass):
    def __init__(self, function: Callable[[Rewriter], Any], **properties: Any) -> None:
        self.function = function
        self.__doc__ = function.__doc__
        self._take_name(name_of(function))
        vars(self).update(properties)

    def apply(self, graph: Rewriter) -> None:
        result = self.function(graph)
        if isinstance(result, ir.Model | Model | onnx.ModelProto) and result is not graph.ir:
            graph.resynchronize(load(result).ir.clone())


@overload
def graph_pass(function: Callable[[Rewriter], Any], /) -> Pass: ...
@overload
def graph_pass(
    *,
    enabled: bool = ...,
    needs_static_shapes: bool = ...,
    uses_editor_only: bool = ...,
    tolerance: float = ...,
    changes_interface: bool = ...,
) -> Callable[[Callable[[Rewriter], Any]], Pass]: ...
def graph_pass(
    function: Any = None,
    /,
    *,
    enabled: bool = True,
    needs_static_shapes: bool = False,
    uses_editor_only: bool = False,
    tolerance: float = 0.0,
    changes_interface: bool = False,
) -> Any:
    """Makes a pass of a function that takes the graph and edits it."""
    make = functools.partial(
        FunctionPass,
        enabled_by_default=enabled,
        needs_static_shapes=needs_static_shapes,
        uses_editor_only=uses_editor_only,
        tolerance=tolerance,
        changes_interface=changes_interface,
    )
    return make if function is None else make(function)


class ForeignPass(Pass):
    """An onnx-ir pass, or an onnxscript rule or rule set."""

    def __init__(self, foreign: Any) -> None:
        self.foreign = foreign
        self._take_name(name_of(foreign))

    def apply(self, graph: Rewriter) -> None:
        if not isinstance(self.foreign, ir.passes.PassBase):
            self.foreign.apply_to_model(graph.ir)
            return
        result = self.foreign(graph.ir)
        if result.modified and result.model is not graph.ir:
            graph.resynchronize(result.model)


def as_pass(item: Any) -> Pass:
    if isinstance(item, Pass):
        KNOWN_NAMES.add(item.name)
        return item
    if isinstance(item, str):
        catalog: dict[str, Pass] = hooks.call("builtin_passes")
        if item not in catalog:
            raise PasslabError(unknown_name("built-in pass", item, catalog))
        return catalog[item]
    if isinstance(item, type):
        return as_pass(item())
    if isinstance(item, ir.passes.PassBase) or hasattr(item, "apply_to_model"):
        return ForeignPass(item)
    if callable(item):
        return FunctionPass(item)
    raise PasslabError(f"A {type(item).__name__} is not a pass.")
