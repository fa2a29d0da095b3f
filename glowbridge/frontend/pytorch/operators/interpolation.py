"""Exports linear upsampling of a signal as ONNX's Resize, which a stream can follow in time.

The exporter has no translation for it in one dimension, and would gather each sample by its index.
"""

from collections.abc import Sequence
from typing import Any

import torch

LINEAR = torch.ops.aten.upsample_linear1d.vec


def upsamples_signal(program: torch.export.ExportedProgram) -> bool:
    return any(node.target is LINEAR for node in program.graph.nodes)


def upsample_linear(
    x: torch.Tensor, size: Any, align_corners: bool, scales: Sequence[float] | None
) -> Any:
    """A decomposition for whole factors, which treats the signal as an image of one row."""
    if align_corners or not scales or scales[0] % 1:
        return NotImplemented
    image = torch.ops.aten.upsample_bilinear2d.vec(x.unsqueeze(2), size, False, [1.0, *scales])
    return image.squeeze(2)
