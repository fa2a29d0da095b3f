"""Exports a module with the dimensions that `--dim NAME=LOW..HIGH` names left open.

PyTorch follows one example through `forward`, and records as guards what it assumed of the lengths.
Most guards only pick a memory layout, so the export is compared with the module where one fails.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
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

_aten = torch.ops.aten
_RECURRENT = (_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input)
_NEAR_ENDS = 64  # Guards are tried at this many sizes from each end of a range.
_MAX_COMPARISONS = 12
_TOLERANCE = 1e-2  # Another branch changes far more. Verification judges the rounding.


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
        dims = {size.node._expr: dim for size, dim in sizes if isinstance(size, torch.SymInt)}
        modes = (x.fake_mode for x in fakes.values() if hasattr(x, "fake_mode"))
        guards = dict.fromkeys(g.expr for g in next(modes).shape_env.guards) if sizes else {}
        found = []
        for guard in guards:
            if guard.free_symbols <= dims.keys():
                for line in self._lines(guard, {dims[symbol] for symbol in guard.free_symbols}):
                    failing = [at for at in line if _fails(guard, dims, at)]
                    found += [*failing[-1:], *failing[len(failing) // 2 :][:1], *failing[:1]]
            else:  # It is about a size that PyTorch has since made a constant.
                found += [{**self.traced, dim: self.bounds[dim].high - 1} for dim in self.bounds]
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
        if wrong is not None and not differs(self.traced):
            changed = [name for name in wrong if wrong[name] != self.traced[name]]
            here, there = (
                ", ".join(f"{n}={at[n]}" for n in changed) for at in (wrong, self.traced)
            )
            fixed = " ".join(f"--dim {name}={self.bounds[name].high}" for name in changed)
            raise ModelError(
                f"forward does something else at {here} than at {there}, and PyTorch exports only "
                f"one of the two. Leave {here} out of the range, or pass {fixed}"
            )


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
