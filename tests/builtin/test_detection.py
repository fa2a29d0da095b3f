"""RoiAlign, and the operators whose number of results depends on the data."""

import itertools

import numpy as np
import pytest
from support.backend import QUICK_FORMS, Net
from support.graphs import parse
from support.open_nets import OpenNet

import glowbridge

MODES = list(itertools.product(("avg", "max"), ("half_pixel", "output_half_pixel")))


def regions(net, *shape):
    """Boxes of many sizes, some of which reach outside a small image."""
    corners = net.random.uniform(-4, 14, (*shape[:-1], 2))
    sizes = net.random.uniform(0, 12, corners.shape)
    return np.concatenate([corners, corners + sizes], -1).astype(np.float32)


@pytest.mark.parametrize("build", QUICK_FORMS)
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


def ties(net):
    return lambda *shape: net.random.integers(0, 8, shape).astype(np.float32) / 8


@pytest.mark.parametrize("build", QUICK_FORMS)
def test_a_detector_keeps_onnx_runtimes_boxes_in_its_order(build):
    net = OpenNet(1, n=(0, 24), h=(1, 6))
    boxes = net.input(2, "n", 4, draw=lambda *shape: regions(net, *shape).round())
    scores = net.node("Transpose", net.input(2, "n", 3, draw=ties(net)), perm=[0, 2, 1])
    net.node("NonMaxSuppression", boxes, scores, [3], 0.2, center_point_box=1)
    swapped = net.node("Gather", boxes, [2, 1, 0, 3], axis=2)
    net.node("NonMaxSuppression", swapped, scores, net.feed([5]), net.feed(np.float32([0.25])))
    kept = net.node("NonMaxSuppression", boxes, scores, [2**63 - 1], 0.1, 0.5)
    chosen = net.node("GatherND", boxes, net.node("Gather", kept, [0, 2], axis=1))
    images = net.node("Gather", kept, np.int64(0), axis=1)
    crops = net.node("RoiAlign", net.input(2, 5, "h", 9), chosen, images, output_width=2)
    features = net.node("Flatten", net.node("Conv", crops, net.noise(4, 5, 1, 2)))
    net.node("Softmax", net.node("MatMul", features, net.noise(4, 3)))
    net.check(build)


def test_nonzero_and_compress():
    net = OpenNet(2, n=(0, 9), m=(1, 4))
    for shape in [("n",), (3, "n", "m"), (2, 5)]:
        net.node("NonZero", net.node("Relu", net.input(*shape)))
    mask = net.node("Less", net.input("n"), 0.0)
    net.node("ReduceSum", net.node("Compress", net.input(2, "n", 3), mask, axis=1), [1])
    net.node("Compress", net.input("m", 3), mask)
    net.check()


@pytest.mark.parametrize("layer", ["NonZero(x)", "NonMaxSuppression(boxes, x, most)"])
def test_more_results_than_the_bound_are_an_error(layer, tmp_path):
    text = f"g (float[1, 1, 9] x) => (int64[] y) {{ y = {layer} }}"
    boxes = np.arange(36, dtype=np.float32).reshape(1, 9, 4)
    model = parse(text, boxes=boxes, most=[9])
    bundle = glowbridge.compile(model, output=tmp_path, dim="y=0..4", verify=False)
    with pytest.raises(glowbridge.InputError, match=r"'y'.*4"):
        bundle.run(x=np.ones((1, 1, 9), np.float32))
