"""The description of an operator, and the table of all of them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import onnx_ir as ir

from passlab.ops import dtypes, registration
from passlab.ops.facts import Array, Fact
from passlab.ops.schema import Signature, attribute_value, standard_signature

# The domain of operators that exist only inside `compile`.
PRIVATE = "passlab"


class Kind(enum.Enum):
    """How an operator reads its operands, which decides how it is fused and laid out."""

    RESHAPE = "the same elements in the same order"
    VIEW = "a strided selection of one operand"
    ELEMENTWISE = "each result from the same position of every operand"
    MOVE = "each result from some position of an operand"
    ROWS = "each result from a whole row"
    WINDOW = "each result from a neighbourhood"
    PRODUCT = "a matrix product or convolution"
    GENERAL = "anything else; it is never fused"


class Operator:
    """Subclass this to describe an operator. An instance is one node's use of it.

    Annotated fields receive the node's attributes. They also receive inputs of the same name,
    such as `axes`, which ONNX moved from attributes to inputs over the opsets. The other inputs
    are the operands, and are passed to `infer` and `array`.

    `array` is written once against `xp`, which is NumPy, CuPy, or the tracer that turns it into
    a CUDA kernel. It sees 16-bit floats as float32, and its results are converted to the types
    that `infer` gives.
    """

    name: ClassVar[str]
    domain: ClassVar[str] = ""
    since: ClassVar[int] = 1
    kind: ClassVar[Kind] = Kind.GENERAL
    # The names of the inputs, for an operator that ONNX has no schema for.
    inputs: ClassVar[tuple[str, ...]] = ()
    # Fields that `infer` can use even when they hold symbolic or unknown numbers.
    symbolic_fields: ClassVar[tuple[str, ...]] = ()
    # Fields that receive attributes only: an input of the same name stays an operand.
    never_parameters: ClassVar[tuple[str, ...]] = ()
    # Whether `array` only moves elements, so that it also works on symbolic ones.
    moves_symbols: ClassVar[bool] = False
    # Whether `infer` can do without the ranks of the operands.
    needs_ranks: ClassVar[bool] = True
    # Whether each run gives other results, so that it must not be computed ahead of time.
    is_random: ClassVar[bool] = False
    # For `Kind.GENERAL`: whether `array` can be traced after all, into kernels that are not fused.
    traced: ClassVar[bool] = False
    # Whether `array` also takes and gives numbers of 8 bits and fewer that NumPy lacks.
    narrow_types: ClassVar[bool] = False
    # The body of a CUDA kernel that is to run in place of `array`.
    cuda: ClassVar[str] = ""

    version: int
    outputs: int
    operands: tuple[int, ...]
    parameter_type: Any  # The element type of the last input that went into a field.

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            cls.name = cls.__dict__.get("name", cls.__name__)
            if not cls.__module__.startswith("passlab."):
                registration.complete(cls, Operator, fields_of(cls))
            if cls.cuda:  # Source that is written by hand cannot be fused.
                cls.kind = Kind.GENERAL
            OPERATORS[cls.domain, cls.name] = cls
            _binding.cache_clear()
            signature.cache_clear()

    def infer(self, *operands: Any) -> Any:
        """The Fact of each result. By default, there is one and it is like the first operand."""
        return Fact(operands[0].dtype, operands[0].shape)

    def array(self, xp: Any, *operands: Any) -> Any:
        raise NotImplementedError

    def launch(self, *operands: Any) -> tuple[int, int] | None:
        """The blocks and threads per block for `cuda`. None is a thread for each result element."""
        return None

    def is_supported(self) -> bool:
        """False for rare attribute values, which are left to ONNX's own implementation."""
        return True

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        """For `Kind.ROWS`: the axes of the first operand that make up a row."""
        raise NotImplementedError

    def flops(self, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        """Arithmetic operations, given the shapes of the operands and results."""
        return None

    @classmethod
    def implied(cls, attribute: str, operands: Sequence[Any]) -> Any:
        """The default of an attribute where it depends on the operands' shapes."""
        return None

    def apply(self, xp: Any, operands: Sequence[Array], types: Sequence[Any]) -> list[Array]:
        """Runs `array`, and gives its results the element types `types`."""
        if self.kind not in (Kind.RESHAPE, Kind.VIEW, Kind.MOVE):
            operands = [
                x.astype(dtypes.FLOAT32) if x is not None and x.dtype in dtypes.HALVES else x
                for x in operands
            ]
        results = self.array(xp, *operands)
        if not isinstance(results, list | tuple):
            results = [results]
        return [xp.asarray(x).astype(t, copy=False) for x, t in zip(results, types, strict=False)]


OPERATORS: dict[tuple[str, str], type[Operator]] = {}


def lookup(domain: str, op_type: str) -> type[Operator] | None:
    return OPERATORS.get((domain, op_type))


def fields_of(cls: type[Operator]) -> set[str]:
    declared = (vars(base).get("__annotations__", {}) for base in cls.__mro__)
    names = {
        name for each in declared for name, hint in each.items() if "ClassVar" not in str(hint)
    }
    return names - set(Operator.__annotations__)


@functools.cache
def signature(domain: str, op_type: str, version: int) -> Signature | None:
    """The signature of one of ONNX's operators, or of a registered one."""
    cls = lookup(domain, op_type)
    if cls is None or not cls.inputs:
        return standard_signature(domain, op_type, version)
    return registration.own_signature(cls, fields_of(cls))


@functools.cache
def _binding(domain: str, op_type: str, version: int) -> Any:
    cls, found = lookup(domain, op_type), signature(domain, op_type, version)
    if cls is None or found is None or version < cls.since:
        return None
    fields = fields_of(cls)
    named = fields - set(cls.never_parameters)
    parameters = {position: name for position, name in enumerate(found.inputs) if name in named}
    return cls, fields, found.defaults, parameters


def parameter_positions(node: ir.Node, version: int) -> Sequence[int]:
    """The inputs whose contents, and not only shapes, must be known to plan the node."""
    binding = _binding(node.domain, node.op_type, version)
    return list(binding[3]) if binding else []


def bind(node: ir.Node, version: int, inputs: Sequence[Fact | None]) -> Operator | None:
    """Describes one node. None if we do not know its operator, or too little of its fields."""
    binding = _binding(node.domain, node.op_type, version)
    if binding is None:
        return None
    cls, fields, defaults, parameters = binding
    operator: Operator = cls()
    values = operator.__dict__
    values.update(defaults)
    for name, attribute in node.attributes.data.items():
        value = attribute_value(attribute)
        if value is None or (name not in fields and value != defaults.get(name)):
            return None
        values[name] = value
    operands = []
    for position, fact in enumerate(inputs):
        if position not in parameters:
            operands.append(position)
        elif fact is not None:
            if fact.constant is not None:
                contents = fact.constant.tolist()
            elif parameters[position] in cls.symbolic_fields and fact.is_small:
                contents = fact.contents().tolist()
            else:
                return None
            values[parameters[position]] = tuple(contents) if fact.shape else contents
            operator.parameter_type = fact.dtype
    operator.version, operator.operands = version, tuple(operands)
    operator.outputs = len(node.outputs)
    return operator if operator.is_supported() else None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int] | int, rank: int) -> tuple[int, ...]:
    return tuple(axis_of(axis, rank) for axis in ((axes,) if isinstance(axes, int) else axes))


def along(axis: int, rank: int) -> tuple[int, ...]:
    """The shape that lays a vector along one axis."""
    return tuple(-1 if i == axis else 1 for i in range(rank))


def scalar(parameter: Any) -> Any:
    """Exporters write scalar inputs with shape [] or [1]."""
    return parameter[0] if isinstance(parameter, tuple) else parameter
