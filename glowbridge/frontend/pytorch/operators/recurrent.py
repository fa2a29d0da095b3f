"""Translates recurrent layers to ONNX's LSTM, GRU and RNN where the dynamo exporter doesn't.

The exporter unrolls `nn.RNN` and decomposes the cells, which hides their state, and it ignores an
LSTM's `proj_size`. Each translation takes the arguments of the ATen operator that it replaces.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch.fx import Node

Translations = dict[Callable[..., Any], Callable[..., Any]]

_aten = torch.ops.aten
_op: Any = opset18  # Its functions add nodes to the graph while the exporter runs.


@dataclass(frozen=True)
class _RecurrentOp:
    operator: str
    gates: Sequence[int]  # PyTorch's gates, in ONNX's order
    activation: str | None = None
    attributes: dict[str, int] = field(default_factory=dict)


_LSTM = _RecurrentOp("LSTM", (0, 3, 1, 2))
_GRU = _RecurrentOp("GRU", (1, 0, 2), attributes={"linear_before_reset": 1})
_TANH, _RELU = _RecurrentOp("RNN", (0,), "Tanh"), _RecurrentOp("RNN", (0,), "Relu")
LAYER_KINDS = {"lstm": _LSTM, "gru": _GRU, "rnn_tanh": _TANH, "rnn_relu": _RELU}


def _stacked(tensors: Iterable[Any]) -> Any:
    return _op.Concat(*(_op.Unsqueeze(tensor, [0]) for tensor in tensors), axis=0)


def _layer(
    kind: _RecurrentOp,
    hidden: int,
    x: Any,
    starts: Sequence[Any],
    directions: Sequence[Sequence[Any]],
    lengths: Any = None,
) -> Any:
    """Emits one recurrent node. Each direction has two weight matrices, then two biases if any."""

    def reorder(tensor: Any) -> Any:
        gates = (_op.Slice(tensor, [g * hidden], [(g + 1) * hidden], [0]) for g in kind.gates)
        return _op.Concat(*gates, axis=0)

    weights, state_weights, *biases = (
        _stacked(map(reorder, parts)) for parts in zip(*directions, strict=True)
    )
    activations = {"activations": [kind.activation] * len(directions)} if kind.activation else {}
    return getattr(_op, kind.operator)(
        x,
        weights,
        state_weights,
        _op.Concat(*biases, axis=1) if biases else None,
        lengths,
        *starts,
        direction="bidirectional" if len(directions) == 2 else "forward",
        hidden_size=hidden,
        **activations,
        **kind.attributes,
    )


def _projected_layer(
    x: Any,
    starts: Sequence[Any],
    directions: Sequence[Sequence[Any]],
    from_zero: bool,
    lengths: Any,
) -> Any:
    """Emits a projected LSTM as a plain one, followed by the projection.

    The projection is also folded into the recurrent weights. The plain LSTM's `h` is the value
    before the projection, so it can't hold a nonzero initial state. That state goes into extra
    hidden units, which have no weights and so are zero after one time step.
    """
    projected, hidden = directions[0][-1].shape
    extra = 0 if from_zero else projected

    def widen(tensor: Any, rank: int) -> Any:
        """Pads each gate with zero weights for the extra units."""
        gates = _op.Pad(_op.Reshape(tensor, [4, hidden, -1]), [0, 0, 0, 0, extra, 0])
        return _op.Reshape(gates, [4 * (hidden + extra), -1][:rank])

    plain = []
    for weights, state_weights, *biases, projection in directions:
        merged = _op.MatMul(state_weights, projection)
        merged = _op.Concat(merged, state_weights, axis=1) if extra else merged
        plain.append([widen(weights, 2), widen(merged, 2), *(widen(bias, 1) for bias in biases)])
    h, c = starts
    wide = [_op.Pad(h, [0, 0, hidden, 0, 0, 0]), _op.Pad(c, [0, 0, 0, 0, 0, extra])]
    results = _layer(_LSTM, hidden + extra, x, wide if extra else [c, c], plain, lengths)
    y, h, c = (_op.Slice(result, [0], [hidden], [-1]) if extra else result for result in results)
    matrices = [_op.Transpose(own[-1], perm=[1, 0]) for own in directions]
    projections = matrices[0] if len(matrices) == 1 else _stacked(matrices)
    return _op.MatMul(y, projections), _op.MatMul(h, projections), c


def _layers(kind: _RecurrentOp, from_zero: bool = False, lengths: Any = None) -> Callable[..., Any]:
    """Returns the translation of a whole `nn.LSTM` or `nn.RNN`, with all of its layers."""

    def translate(
        input: Any,
        hx: Any,
        params: Sequence[Any],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Any, ...]:
        states = hx if kind is _LSTM else [hx]
        count = 2 if bidirectional else 1
        each = len(params) // (num_layers * count)
        x = _op.Transpose(input, perm=[1, 0, 2]) if batch_first else input
        ends = []
        for first in range(0, num_layers * count, count):
            directions = [params[n * each : (n + 1) * each] for n in range(first, first + count)]
            starts = [_op.Slice(state, [first], [first + count], [0]) for state in states]
            if each % 2:  # A projection follows the pairs of matrices and biases.
                y, *end = _projected_layer(x, starts, directions, from_zero, lengths)
            else:
                y, *end = _layer(kind, directions[0][1].shape[1], x, starts, directions, lengths)
            x = _op.Reshape(_op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
            ends.append(end)
        y = _op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
        return y, *(_op.Concat(*parts, axis=0) for parts in zip(*ends, strict=True))

    return translate


def layer_with_lengths(
    x: Any,
    lengths: Any,
    starts: Sequence[Any],
    params: Sequence[Any],
    kind: str,
    num_layers: int,
    bidirectional: bool,
) -> tuple[Any, ...]:
    """Translates the operator that `packed.py` traces, whose sequences have their own lengths."""
    lengths = _op.Cast(lengths, to=ir.DataType.INT32)
    translate = _layers(LAYER_KINDS[kind], lengths=lengths)
    hx = starts if kind == "lstm" else starts[0]
    return tuple(translate(x, hx, params, True, num_layers, 0.0, False, bidirectional, False))


def _cell(kind: _RecurrentOp) -> Callable[..., Any]:
    """Returns the translation of a cell, as a layer with one time step."""

    def translate(
        input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
    ) -> Any:
        starts = [_op.Unsqueeze(state, [0]) for state in (hx if kind is _LSTM else [hx])]
        params = [tensor for tensor in (w_ih, w_hh, b_ih, b_hh) if tensor is not None]
        _, *ends = _layer(kind, w_hh.shape[1], _op.Unsqueeze(input, [0]), starts, [params])
        states = tuple(_op.Squeeze(end, [0]) for end in ends)
        return states if kind is _LSTM else states[0]

    return translate


RNNS: Translations = {_aten.rnn_tanh.input: _layers(_TANH), _aten.rnn_relu.input: _layers(_RELU)}
CELLS: Translations = {
    _aten.lstm_cell.default: _cell(_LSTM),
    _aten.gru_cell.default: _cell(_GRU),
    _aten.rnn_tanh_cell.default: _cell(_TANH),
    _aten.rnn_relu_cell.default: _cell(_RELU),
}


def projected_lstms(from_zero: bool) -> Translations:
    """The translation of LSTMs. `from_zero` promises that each projected one starts from zeros."""
    return {_aten.lstm.input: _layers(_LSTM, from_zero)}


_ZEROS = (_aten.zeros.default, _aten.new_zeros.default, _aten.zeros_like.default)


class RecurrentExport:
    """Chooses the translations for a program, from the way that it calls its recurrent layers."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        nodes = list(program.graph.nodes)
        self._projected = [node for node in nodes if _is_projected_lstm(node)]
        cells = [node for node in nodes if node.target in CELLS]
        calls = Counter(node.args[3] for node in cells)  # counted by their recurrent weights
        varying = input_dependent(program)
        # Cells in a loop from a constant state stay decomposed. As recurrent nodes, they would have
        # that state turned into an input and an output (by `normalize/state/lifting.py`), which
        # would carry the result of the loop's first iteration, and not of its last.
        self._has_loop_from_constant = any(
            calls[node.args[3]] > 1 and varying.isdisjoint(_initial_states(node)) for node in cells
        )

    def translations(self) -> Translations:
        """The entries to add to the exporter's `custom_translation_table`."""
        table = RNNS if self._has_loop_from_constant else RNNS | CELLS
        if not self._projected:
            return table
        starts = (start for node in self._projected for start in _initial_states(node))
        return table | projected_lstms(all(start.target in _ZEROS for start in starts))

    def notices(self) -> list[str]:
        if not self._has_loop_from_constant:
            return []
        return [
            "forward calls a recurrent cell in a loop from a constant state, so the cell starts "
            "afresh in every step. To carry its state, pass it to forward and return it."
        ]


def _initial_states(node: Node) -> list[Node]:
    state: Any = node.args[1]
    return [state] if isinstance(state, Node) else list(state)


def _is_projected_lstm(node: Node) -> bool:
    if node.target is not _aten.lstm.input:
        return False
    h, c = (start.meta["val"].shape for start in _initial_states(node))
    return bool(h != c)


def input_dependent(program: torch.export.ExportedProgram) -> set[Node]:
    """The nodes whose values depend on the inputs' values, and not only on their shapes."""
    varying: set[Node] = set()
    for node in program.graph.nodes:
        operator = getattr(node.target, "__name__", "").partition(".")[0]
        is_filled = operator.startswith("new_") or operator.endswith("_like")
        reads_input = not is_filled and not varying.isdisjoint(node.all_input_nodes)
        if reads_input or node.name in program.graph_signature.user_inputs:
            varying.add(node)
    return varying
