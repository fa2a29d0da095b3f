"""Detectors that end in torchvision's operators. They are skipped without that package."""

import numpy as np
import pytest
import torch

import glowbridge

ops = pytest.importorskip("torchvision.ops")


class Detector(torch.nn.Module):
    def forward(self, features, centres, scores):
        boxes = torch.cat([centres[:, :2].sigmoid() * 8, centres[:, 2:].sigmoid() * 8 + 8], 1)
        best, labels = scores.softmax(1).max(1)
        likely = best > 0.4
        boxes, best, labels = boxes[likely], best[likely], labels[likely]
        kept = ops.batched_nms(boxes, best, labels, 0.5)[:10]
        crops = ops.roi_align(features, [boxes[kept]], 3, 0.5, aligned=True)
        return crops, labels[kept], ops.nms(boxes, best, 0.6)


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 1100])  # The library has another method for many boxes.
def test_a_detector_compiles_with_its_suppression(count, tmp_path):
    random = torch.Generator().manual_seed(0)
    shapes = {"features": (1, 4, 8, 8), "centres": (count, 4), "scores": (count, 3)}
    inputs = {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
    bundle = glowbridge.compile(Detector(), tuple(inputs.values()), output=tmp_path)
    for scores in (inputs["scores"], torch.zeros(count, 3)):  # With the second, no box is likely.
        given = inputs | {"scores": scores}
        actual = bundle.run({name: x.numpy() for name, x in given.items()})
        for ours, theirs in zip(actual.values(), Detector()(**given), strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-5, strict=True)
