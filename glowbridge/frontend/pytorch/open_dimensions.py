"""Exports a module with the dimensions that `--dim NAME=LOW..HIGH` names left open.

PyTorch follows one example through `forward`, and records as guards what it assumed of the lengths.
Most guards only pick a memory layout, so the export is compared with the module where one fails.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from unittest.mock import patch

import numpy as np
import onnx
import onnx_ir as ir
import sympy
import torch

from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.core.strings import format_shape
from glowbridge.frontend.pytorch.state.module_state import Tensors
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.options import Bounds, ModelOptions

Point = Mapping[str, int]  # It has a size for each open dimension.

_T = TypeVar("_T")
_aten = torch.ops.aten
_RECURRENT = (_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input)
_NEAR_ENDS = 64  # Guards are tried at this many sizes from each end of a range.
_MAX_COMPARISONS = 12
_TOLERANCE = 1e-3  # Another branch changes far more. Verification judges the rounding.


@dataclass(frozen=True)
class OpenDimensions:
    """The name of each open axis of each input, and each name's range."""

    axes: Mapping[str, Mapping[int, str]]
    bounds: Mapping[str, Bounds]

    @classmethod
    def of(cls, inputs: Tensors, options: ModelOptions) -> Self:
        options = options.with_shape_named(list(inputs))
        bounds = {name: size for name, size in options.dims.items() if isinstance(size, Bounds)}
        axes = {}
        for name, shape in options.shapes.items():
            named = {axis: dim for axis, dim in shape.names.items() if dim in bounds}
            if named and name in inputs:
                if len(shape.dims) != inputs[name].ndim:
                    raise UsageError(
                        f"--shape {name}={shape} has another number of axes than its example, "
                        f"{format_shape(inputs[name].shape)}"
                    )
                axes[name] = named
        used = {dim for named in axes.values() for dim in named.values()}
        return cls(axes, {name: size for name, size in bounds.items() if name in used})

    @property
    def traced(self) -> Point:
        """The sizes to export at. PyTorch takes a size of 0 or 1 for a constant."""
        return {name: max(bounds.high, 2) for name, bounds in self.bounds.items()}

    def resized(self, inputs: Tensors, point: Point) -> Tensors:
        """Returns copies of the inputs, repeated or cut to these sizes."""
        resized = {name: tensor.clone() for name, tensor in inputs.items()}
        for name, named in self.axes.items():
            shape = [point.get(named.get(axis, ""), n) for axis, n in enumerate(inputs[name].shape)]
            resized[name] = torch.from_numpy(np.resize(inputs[name].numpy(force=True), shape))
        return resized

    def dynamic_shapes(self, inputs: Tensors) -> Any:
        """Returns that argument of `torch.export.export`, for a `forward(*tensors)`."""
        each = (dict.fromkeys(self.axes.get(name, ()), torch.export.Dim.AUTO) for name in inputs)
        return (tuple(each),) if self.axes else None

    def name_axes(self, graph: ir.Graph) -> None:
        for value in graph.inputs:
            if (named := self.axes.get(str(value.name))) and value.shape is not None:
                value.shape = ir.Shape([named.get(axis, n) for axis, n in enumerate(value.shape)])

    def doubtful_points(
        self, program: torch.export.ExportedProgram, names: Sequence[str]
    ) -> list[Point]:
        """Returns some allowed sizes at which each of the program's guards fails."""
        fakes = {node.name: node.meta.get("val") for node in program.graph.nodes}
        given = zip(names, program.graph_signature.user_inputs, strict=True)
        sizes = [
            (fakes[placeholder].shape[axis], dim)
            for name, placeholder in given
            for axis, dim in self.axes.get(name, {}).items()
        ]
        for size, dim in sizes:
            if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
                raise ModelError(
                    f"PyTorch can't leave {dim!r} open: the model works at only one size of it, "
                    "as when it sets a layer's width or the length of a Python loop. "
                    f"Pass {self.fixed_flags([dim])}"
                )
        dims = {size.node._expr: dim for size, dim in sizes}
        guards = dict.fromkeys(g.expr for g in sizes[0][0].node.shape_env.guards) if sizes else {}
        found = []
        for guard in guards:
            if guard.free_symbols <= dims.keys():
                for line in self._lines(guard, {dims[symbol] for symbol in guard.free_symbols}):
                    failing = [at for at in line if _fails(guard, dims, at)]
                    found += [*failing[-1:], *failing[len(failing) // 2 :][:1], *failing[:1]]
        return found

    def _lines(self, guard: Any, dims: set[str]) -> Iterator[list[Point]]:
        """Yields the points along each dimension that are near its ends or the guard's numbers."""
        numbers = {abs(int(n)) + step for n in guard.atoms(sympy.Integer) for step in (-1, 0, 1)}
        for dim in sorted(dims):
            allowed = range(self.bounds[dim].low, self.bounds[dim].high + 1)
            sizes = {*allowed[:_NEAR_ENDS], *allowed[-_NEAR_ENDS:], *numbers}
            yield [{**self.traced, dim: size} for size in sorted(sizes) if size in allowed]

    def check_export(
        self,
        proto: onnx.ModelProto,
        run: Callable[[Arrays], Arrays],
        inputs: Tensors,
        doubtful: Sequence[Point],
    ) -> None:
        """Raises if the export differs from the module at one of the points, or at the shortest."""
        if not self.axes:
            return
        shortest = {name: max(bounds.low, 1) for name, bounds in self.bounds.items()}
        points = dict.fromkeys(tuple(point.items()) for point in (shortest, *doubtful))
        generator = torch.Generator().manual_seed(0)

        def differs(point: Point) -> bool:
            arrays = {
                name: (x if x.any() else _stand_in(x, generator)).numpy(force=True)
                for name, x in self.resized(inputs, point).items()
            }
            try:
                expected = run(arrays)
            except ModelError:
                return False  # The module doesn't take this size, which normalizing reports.
            try:
                actual = session.run(arrays)
            except RunError:
                return True
            return not all(_is_close(actual[name], array) for name, array in expected.items())

        try:
            session = Session(proto)
        except RunError:
            return
        wrong = next(filter(differs, map(dict, list(points)[:_MAX_COMPARISONS])), None)
        if wrong is None or differs(self.traced):  # The latter is for verification to explain.
            return
        changed = [name for name in wrong if wrong[name] != self.traced[name]]
        here, there = (", ".join(f"{n}={at[n]}" for n in changed) for at in (wrong, self.traced))
        flags = self.fixed_flags(changed)
        if len(changed) == 1:
            [name] = changed
            sizes = range(wrong[name] + 1, self.bounds[name].high)
            first = bisect_left(sizes, True, key=lambda n: not differs({**wrong, name: n}))
            flags = f"--dim {name}={sizes[first]}..{sizes.stop}" if sizes[first:] else flags
        raise ModelError(
            f"PyTorch exports what forward does at {there}, and that gives another result than "
            f"forward at {here}. Pass {flags}"
        )

    def explaining(self, export: Callable[["OpenDimensions"], _T]) -> _T:
        """Exports. If that fails only with open dimensions, the error says how to fix them."""
        try:
            return export(self)
        except ModelError as error:
            if not self.axes or "--dim" in str(error):
                raise
            export(OpenDimensions({}, {}))
            flags = self.fixed_flags(self.bounds)
            raise ModelError(f"{error}. It exports for one size, with {flags}") from error

    def fixed_flags(self, names: Iterable[str]) -> str:
        return " ".join(f"--dim {name}={self.bounds[name].high}" for name in names)


def _fails(guard: Any, dims: Mapping[sympy.Symbol, str], point: Point) -> bool:
    try:
        return not guard.xreplace({symbol: sympy.Integer(point[d]) for symbol, d in dims.items()})
    except (ArithmeticError, AssertionError, TypeError):  # A size in it is 0 or negative there.
        return True


def _stand_in(zeros: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Zeros would hide most differences."""
    if zeros.is_floating_point():
        return torch.rand(zeros.shape, generator=generator).to(zeros)
    return torch.ones_like(zeros)


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (actual, expected))
    return bool(np.abs(a - b).max(initial=0) <= _TOLERANCE * np.abs(b).max(initial=1e-3))


@contextlib.contextmanager
def recurrent_layers_of_any_length() -> Iterator[None]:
    """Gives the recurrent layers plain shape rules. PyTorch's own loop over the time steps."""

    def shapes(x: Any, state: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
        states = state if isinstance(state, list | tuple) else [state]
        *_, bidirectional, _batch_first = settings
        y = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
        return y, *map(torch.empty_like, states)

    with contextlib.ExitStack() as stack:
        for operator in _RECURRENT:
            key = torch._C.DispatchKey.CompositeImplicitAutograd
            stack.enter_context(patch.dict(operator.py_kernels, {key: shapes}))
            table = torch._decomp.global_decomposition_table["post_autograd"]
            stack.enter_context(patch.dict(table, {operator: shapes}))
            operator._dispatch_cache.clear()
            stack.callback(operator._dispatch_cache.clear)
        yield
