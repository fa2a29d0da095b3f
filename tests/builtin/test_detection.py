"""RoiAlign, and the operators whose number of results depends on the data."""

import itertools

import numpy as np
import pytest
from support.backend import FORMS, Net

MODES = list(itertools.product(("avg", "max"), ("half_pixel", "output_half_pixel")))


def regions(net, *shape):
    """Boxes of many sizes, some of which reach outside a small image."""
    corners = net.random.uniform(-4, 14, (*shape[:-1], 2))
    sizes = net.random.uniform(0, 12, corners.shape)
    return np.concatenate([corners, corners + sizes], -1).astype(np.float32)


@pytest.mark.parametrize("build", FORMS[:2])
def test_roi_align(build):
    net = Net()
    boxes = np.vstack([regions(net, 12, 4), [[3, 3, 3, 3], [-900, 2, 900, 5]]], dtype=np.float32)
    operands = net.input(2, 11, 7, 9), net.feed(boxes), net.feed(np.arange(14) % 2)
    for (mode, mapping), samples in zip(MODES * 2, [0, 2, 3, 0, 1, 0, 0, 1], strict=True):
        net.node(
            "RoiAlign",
            *operands,
            mode=mode,
            coordinate_transformation_mode=mapping,
            sampling_ratio=samples,
            spatial_scale=net.pick(0.5, 1.0),
            output_height=net.integer(1, 3),
            output_width=2,
        )
    bundle = net.check(build)
    # No box can make it read out of bounds, or take long.
    boxes[:3] = [[np.nan] * 4, [-np.inf, 0, np.inf, 1], [-1e30, -1e30, 1e30, 1e30]]
    bundle.run(net.feeds)
