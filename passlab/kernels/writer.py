"""The body of a kernel. Each statement is written once, in the outermost loop that can hold it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from passlab.kernels import dialect
from passlab.kernels.index import ZERO, Index, unflatten
from passlab.kernels.memory import View
from passlab.kernels.steps import Unsupported
from passlab.ops import dtypes
from passlab.ops.dtypes import DType
from passlab.ops.facts import Array

WARP = 32


@dataclass(order=True)
class Scope:
    """The kernel's body or a loop. Of two scopes that are open, the later is the inner one."""

    number: int
    header: list[str] = field(default_factory=list, compare=False)
    body: list[str | Scope] = field(default_factory=list, compare=False)
    lanes: int = field(default=0, compare=False)  # For a loop over the elements of a pack.

    def lines(self) -> Iterator[str]:
        for item in self.body:
            if isinstance(item, str):
                yield item
            else:
                yield from item.header
                yield from (f"  {line}" for line in item.lines())
                yield "}"


class Scalar(NamedTuple):
    """A C variable or literal. `position` is set if it is an index, whose range is known."""

    text: str
    dtype: DType
    scope: Scope | None = None
    position: Index | None = None
    table: Array = None  # The constant that it is an element of.


class Reduction(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    kept: tuple[Index, ...]
    in_window: bool  # Too short or too irregular to share among threads.

    @property
    def extent(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)


def _element(pointer: str, address: Index) -> str:
    """Indices are unsigned, so where a view runs backwards the pointer moves back instead."""
    if address.low >= 0:
        return f"{pointer}[{address}]"
    return f"({pointer} - {-address.low})[{address + -address.low}]"


class Writer:
    """`threads` threads share each row, and each of them takes `lanes` elements at a time.

    A probing writer only lists the reductions, and does not look inside them.
    """

    def __init__(
        self, threads: int = 1, lanes: int = 1, fault_flag: View | None = None, probe: bool = False
    ) -> None:
        self.threads, self.lanes, self.probe = threads, lanes, probe
        self.root = Scope(0)
        self.parameters: dict[Any, tuple[str, View]] = {}
        self.reductions: list[Reduction] = []
        self.largest_index = 0
        self._fault_flag = fault_flag
        self._numbers = itertools.count(1)
        self._known: dict[tuple[str, str], str] = {}

    def count_to(self, size: int) -> None:
        """Notes how far an index goes in an array that is never in memory."""
        self.largest_index = max(self.largest_index, size)

    def open_rows(self, rows: int) -> Index:
        """Starts the kernel, and gives the number of the row that a thread works on."""
        threads, body = self.threads, self.root.body
        number = "(index_t)blockIdx.x * blockDim.x + threadIdx.x"
        if threads == 1:
            body += [f"const index_t row = {number};", f"if (row >= {rows}) return;"]
        elif threads > WARP:
            body += ["const index_t thread = threadIdx.x, row = blockIdx.x;"]
        else:
            body += [
                f"const index_t thread = threadIdx.x % {threads}, wanted = ({number}) / {threads};",
                "// Spare threads repeat the last row, because a shuffle needs the whole warp.",
                f"const index_t row = wanted < {rows} ? wanted : {rows - 1};",
            ]
        return Index.variable("row", rows, self.root)

    def pointer(self, view: View, prefix: str = "in") -> str:
        key = view.buffer, view.offset, view.dtype
        count = sum(name.startswith(prefix) for name, _ in self.parameters.values())
        return self.parameters.setdefault(key, (f"{prefix}{count}", view))[0]

    def _declare(self, ctype: str, text: str, scope: Scope, prefix: str = "t") -> str:
        if (ctype, text) not in self._known:
            name = self._known[ctype, text] = f"{prefix}{next(self._numbers)}"
            scope.body.append(f"const {ctype} {name} = {text};")
        return self._known[ctype, text]

    def _innermost(self, uses: Sequence[Scalar | Index]) -> Scope:
        return max((use.scope for use in uses if use.scope is not None), default=self.root)

    def let(self, dtype: DType, text: str, *uses: Scalar | Index) -> Scalar:
        scope = self._innermost(uses)
        return Scalar(self._declare(dialect.register_type(dtype), text, scope), dtype, scope)

    def convert(self, x: Scalar, dtype: DType) -> Scalar:
        if x.dtype == dtype or (x.dtype in dtypes.HALVES and dtype == dtypes.FLOAT32):
            return x._replace(dtype=dtype)
        if dtype in dialect.ENCODED:
            rounded = dialect.encoded(f"({dialect.register_type(dtype)}){x.text}", dtype)
            return self.let(dtype, dialect.decoded(rounded, dtype), x)
        converted = self.let(dtype, f"({dialect.register_type(dtype)}){x.text}", x)
        return converted._replace(position=x.position) if dtype == dtypes.INT64 else converted

    def position(self, x: Scalar, size: int) -> Index:
        """An element used as an index. One out of range reads element 0, and is reported."""
        if x.position is not None and x.position.low >= 0 and x.position.high < size:
            return x.position
        if x.table is not None and x.table.size and 0 <= x.table.min() <= x.table.max() < size:
            scope = self._innermost([x])
            return Index.variable(self._declare("index_t", x.text, scope, "at"), size, scope)
        if self._fault_flag is None or size == 0:
            raise Unsupported("it indexes an empty tensor")
        x = self.convert(x, dtypes.INT64)
        wrapped = self.let(dtypes.INT64, f"{x.text} < 0 ? {x.text} + {size} : {x.text}", x)
        valid = self.let(dtypes.BOOL, f"0 <= {wrapped.text} && {wrapped.text} < {size}", x)
        scope, text = self._innermost([x]), f"{valid.text} ? {wrapped.text} : 0"
        if ("index_t", text) not in self._known:
            scope.body.append(f"if (!{valid.text}) *{self.pointer(self._fault_flag, 'fault')} = 1;")
        return Index.variable(self._declare("index_t", text, scope, "at"), size, scope)

    def _packed(self, view: View, address: Index) -> tuple[Index, Scope] | None:
        """Where the pack starts, if the lanes of the innermost loop are at an aligned address."""
        scope = address.scope
        if scope is None or not scope.lanes:
            return None
        lane = Index.variable(f"lane{scope.number}", scope.lanes, scope)
        start = address + lane * -1
        weights = (view.offset, start.constant, *(weight for _, weight in start.terms))
        aligned = all(weight % scope.lanes == 0 for weight in weights)
        return (start, scope) if aligned and start.scope is not scope else None

    def load(self, view: View, address: Index) -> Scalar:
        pointer = self.pointer(view)
        element = _element(pointer, address)
        if packed := self._packed(view, address):
            start, scope = packed
            pack = f"Pack<{dialect.stored_type(view.dtype)}, {scope.lanes}>"
            text = f"*(const {pack}*)&{_element(pointer, start)}"
            name = self._declare(pack, text, self._innermost([start]), "pack")
            element = f"{name}.lanes[lane{scope.number}]"
        loaded = self.let(view.dtype, dialect.decoded(element, view.dtype), address)
        return loaded._replace(table=view.buffer.source)

    def store(self, view: View, address: Index, x: Scalar, loops: Sequence[Scope]) -> list[str]:
        """Stores inside `loops`. Returns what must follow the innermost of them."""
        pointer, scope = self.pointer(view, "out"), loops[-1] if loops else self.root
        text = dialect.encoded(x.text, view.dtype)
        packed = self._packed(view, address)
        if packed is None:
            first_only = "if (thread == 0) " if self.threads > 1 and scope is self.root else ""
            scope.body.append(f"{first_only}{_element(pointer, address)} = {text};")
            return []
        pack = f"Pack<{dialect.stored_type(view.dtype)}, {scope.lanes}>"
        (loops[-2] if len(loops) > 1 else self.root).body.append(f"{pack} result;")
        scope.body.append(f"result.lanes[lane{scope.number}] = {text};")
        return [f"*({pack}*)&{_element(pointer, packed[0])} = result;"]

    def update(self, view: View, address: Index, x: Scalar, function: str) -> None:
        """Combines `x` with an element that other threads may be updating too."""
        target, dtype = f"&{_element(self.pointer(view, 'out'), address)}", view.dtype
        if function == "add" and dtype in (dtypes.FLOAT32, dtypes.INT32):
            self.root.body.append(f"atomicAdd({target}, {x.text});")
            return
        stored, word = dialect.stored_type(dtype), "long long" if dtype.itemsize == 8 else "int"
        combined = dialect.template(function, dtype).format(dialect.decoded("old", dtype), x.text)
        change = f"[=]({stored} old) -> {stored} {{ return {dialect.encoded(combined, dtype)}; }}"
        self.root.body.append(f"update_atomically<unsigned {word}>({target}, {change});")

    @contextlib.contextmanager
    def running_total(
        self, function: str, dtype: DType, extent: int, element: Callable[[Index], Scalar]
    ) -> Iterator[tuple[Scope, Index, Scalar]]:
        """Opens a loop, and gives it with its counter and the total up to there."""
        scope, counter = self._loop("k", extent)
        total, initial = f"total{scope.number}", dtypes.neutral(function, dtype)
        self.root.body.append(
            f"{dialect.register_type(dtype)} {total} = {dialect.literal(initial, dtype)};"
        )
        with self.nested([scope], self.root):
            combined = dialect.template(function, dtype).format(total, element(counter).text)
            scope.body.append(f"{total} = {combined};")
            yield scope, counter, Scalar(total, dtype, scope)

    def _loop(self, name: str, extent: int, start: str = "0", step: int = 1) -> tuple[Scope, Index]:
        scope = Scope(next(self._numbers))
        name = f"{name}{scope.number}"
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        scope.header = [f"for (index_t {name} = {start}; {name} < {extent}; {advance}) {{"]
        return scope, Index.variable(name, extent, scope)

    def lane_loop(self, lanes: int) -> tuple[list[Scope], Index]:
        if lanes == 1:
            return [], ZERO
        scope, lane = self._loop("lane", lanes)
        scope.header.insert(0, "#pragma unroll")
        scope.lanes = lanes
        return [scope], lane

    def row_loop(self, extent: int) -> tuple[list[Scope], Index]:
        """Loops in which the threads of a row visit each of `extent` positions once."""
        lanes = math.gcd(self.lanes, extent)
        start = "thread" if self.threads > 1 else "0"
        scope, column = self._loop("column", extent // lanes, start, self.threads)
        inner, lane = self.lane_loop(lanes)
        return [scope, *inner], column * lanes + lane

    @contextlib.contextmanager
    def nested(self, loops: Sequence[Scope], parent: Scope) -> Iterator[None]:
        """Attaches loops once they are complete, after all that was hoisted out of them."""
        yield
        for outer, inner in reversed(list(itertools.pairwise([parent, *loops]))):
            outer.body.append(inner)

    def reduce(
        self,
        function: str,
        dtype: DType,
        reduction: Reduction,
        element: Callable[[list[Index]], Scalar],
    ) -> Scalar:
        """Combines `element` over the reduced axes: among a row's threads, or else in a loop."""
        self.reductions.append(reduction)
        self.count_to(reduction.extent)
        wide = dtype if dtype.itemsize >= 4 else dtypes.INT32  # Shuffles move no less.
        initial = dialect.literal(dtypes.neutral(function, dtype), wide)
        if self.probe or reduction.extent == 0:
            return self.convert(Scalar(initial, wide), dtype)
        parent = self._innermost(reduction.kept)
        sizes = [reduction.shape[axis] for axis in reduction.axes]
        shared = parent is self.root and self.threads > 1 and not reduction.in_window
        if shared:
            loops, flat = self.row_loop(reduction.extent)
            at = unflatten(flat, sizes)
        else:
            pairs = [self._loop("k", size) for size in sizes]
            loops, at = [scope for scope, _ in pairs], [index for _, index in pairs]
        total, ctype = f"total{next(self._numbers)}", dialect.register_type(wide)
        combine = functools.partial(str.format, dialect.template(function, wide))
        with self.nested(loops, parent):
            x = self.convert(element(at), wide)
            loops[-1].body.append(f"{total} = {combine(total, x.text)};")
            parent.body.append(f"{ctype} {total} = {initial};")
        if shared:
            self._share(total, ctype, combine("a", "b"))
        return self.convert(Scalar(total, wide, parent), dtype)

    def _share(self, total: str, ctype: str, combination: str) -> None:
        combine, warps = (
            f"[]({ctype} a, {ctype} b) {{ return {combination}; }}",
            self.threads // WARP,
        )
        body = self.root.body
        body.append(f"{total} = across_warp<{min(self.threads, WARP)}>({total}, {combine});")
        if warps > 1:
            body.append(f"__shared__ {ctype} {total}_of_warp[{warps}];")
            body.append(f"{total} = across_block<{warps}>({total}, {combine}, {total}_of_warp);")
