"""An exportable form of `torchvision.ops.batched_nms`.

The library's own branches on the number of boxes, and with many of them loops over the classes
that occur. Neither can be exported where those depend on the data.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def exportable_batched_nms() -> Iterator[None]:
    """Swaps the function's code, since a model may have imported the function under any name."""
    if (library := sys.modules.get("torchvision.ops.boxes")) is None:
        yield
        return
    original = library.batched_nms.__code__
    library.batched_nms.__code__ = _batched_nms.__code__
    try:
        yield
    finally:
        library.batched_nms.__code__ = original


def _batched_nms(
    boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float
) -> torch.Tensor:
    """Moves each class's boxes so far apart that they can't overlap those of another."""
    coordinates = torch.cat([boxes.flatten(), boxes.new_zeros(1)])  # This is never empty.
    offsets = idxs.to(boxes) * (coordinates.max() - coordinates.min() + 1)
    kept: torch.Tensor = torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)
    return kept
