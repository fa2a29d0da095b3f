"""Exports `nn.RNN` as ONNX's RNN. PyTorch's exporter would unroll it, which hides its state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18


def _translation(activation: str) -> Callable[..., Any]:
    op: Any = opset18  # which records nodes while the exporter runs

    def stack(tensors: Sequence[Any]) -> Any:
        return op.Concat(*(op.Unsqueeze(tensor, [0]) for tensor in tensors), axis=0)

    def rnn(
        input: Any,
        hx: Any,
        params: Sequence[Any],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Any, Any]:
        directions = 2 if bidirectional else 1
        # Each direction of each layer has two matrices, then two biases if any.
        each = 4 if has_biases else 2
        x = op.Transpose(input, perm=[1, 0, 2]) if batch_first else input
        ends = []
        for layer in range(num_layers):
            own = params[layer * directions * each : (layer + 1) * directions * each]
            weights, state_weights, *biases = (stack(own[part::each]) for part in range(each))
            y, end = op.RNN(
                x,
                weights,
                state_weights,
                op.Concat(*biases, axis=1) if biases else None,
                None,
                op.Slice(hx, [layer * directions], [(layer + 1) * directions], [0]),
                activations=[activation] * directions,
                direction="bidirectional" if bidirectional else "forward",
                hidden_size=hx.shape[2],
            )
            x = op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
            ends.append(end)
        return op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, op.Concat(*ends, axis=0)

    return rnn


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.rnn_tanh.input: _translation("Tanh"),
    torch.ops.aten.rnn_relu.input: _translation("Relu"),
}
