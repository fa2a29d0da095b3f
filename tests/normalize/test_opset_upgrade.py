"""Operators of other opsets keep their meaning when they are brought to opset 21."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from support.graphs import noise, normalize_checked, parse

from glowbridge.core.errors import BlockedError
from glowbridge.graph.schemas import default_attributes
from glowbridge.normalize import normalize
from glowbridge.normalize.opset_upgrade import RULES
from glowbridge.options import ModelOptions

WEIGHTS = {
    "four": abs(noise(4)),
    "two": noise(2),
    "empty": np.float32([]),
    "grow": np.float32([1, 1, 1.5, 3]),
    "mixed": np.float32([1, 1, 0.7, 2.5]),
    "places": np.int64([[[[1, 0]]]]),
    "patch": noise(1, 1, 1, 2),
    "grid": noise(1, 3, 3, 2),
    "boxes": np.float32([[0, 1, 3, 4]]),
    "first": np.int64([0]),
    "signal": np.int64([4, 5, 3, 2]),
}
TF_NEAREST = 'coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor"'


def model_of(body, opset):
    return parse(f"g (float[1, 4, 5, 6] x) => (float[] y) {{ {body} }}", opset, **WEIGHTS)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = BatchNormalization<spatial = 1>(x, four, four, four, four)"),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)"),
        (9, 'y = Upsample<mode = "linear">(x, grow)'),
        (9, "y = Slice<starts = [1, -3], ends = [3, 99], axes = [1, 3]>(x)"),
        (9, "y, places_of_y = TopK<k = 2>(x)"),
        (9, "y = Scatter<axis = 3>(x, places, patch)"),
        (10, "y = Resize(x, grow)"),
        (10, "y = Resize(x, mixed)"),
        (10, 'y = Resize<mode = "linear">(x, mixed)'),
        (10, "y = Clip<max = 0.25>(x)"),
        (10, "y = Pad<pads = [0, 0, 1, 0, 0, 1, 0, 2], value = 3.0>(x)"),
        (10, "y = Dropout<ratio = 0.3>(x)"),
        (10, "y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, first)"),
        (11, "y = Resize(x, empty, mixed)"),
        (11, f"y = Resize<{TF_NEAREST}>(x, empty, grow)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis = 2>(x)"),
        (11, "y = Hardmax<axis = -2>(x)"),
        (11, "p = GlobalMaxPool(x) y = Softmax(p)"),
        (11, "a, y = Split<axis = 2, split = [2, 3]>(x)"),
        (11, "s = Squeeze<axes = [0]>(x) y = Unsqueeze<axes = [1, -1]>(s)"),
        (11, "y = ReduceSum<axes = [1, -1], keepdims = 0>(x)"),
        (13, "a, y = Split<axis = 1>(x)"),
        (16, 'y = GridSample<mode = "bicubic">(x, grid)'),
        (17, "y = ReduceLogSumExp<axes = [2]>(x)"),
        (17, "y = ReduceMax(x)"),
        (17, "s = Reshape(x, signal) y = DFT(s)"),
        (18, "y = GroupNormalization<num_groups = 2>(x, two, two)"),
        (22, "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)"),
        (24, 'h = Cast<to = 10, round_mode = "up">(x) y = Cast<to = 1>(h)'),
    ],
)
def test_other_opsets_keep_their_meaning_at_21(opset, body):
    assert normalize_checked(model_of(body, opset)).model.opset_imports == {"": 21}


def test_a_window_that_starts_in_the_padding_is_dropped():
    attributes = "kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1"
    network = normalize_checked(model_of(f"y = MaxPool<{attributes}>(x)", 12))
    assert network.model.graph.outputs[0].shape == (1, 4, 3, 4)
    assert network.model.opset_imports == {"": 22}


@pytest.mark.parametrize(
    ("opset", "body"),
    [(28, "y = Mod(x, x)"), (29, 'y = ScatterElements<reduction = "mean">(x, places, patch)')],
)
def test_a_newer_meaning_keeps_its_opset(opset, body):
    assert normalize(model_of(body, opset), ModelOptions()).model.opset_imports == {"": opset}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = BatchNormalization<spatial = 0>(x, four, four, four, four)"),
        (9, "y, m, v, a, b = BatchNormalization(x, four, four, four, four)"),
        (11, f'y = Resize<mode = "linear", {TF_NEAREST}>(x, empty, grow)'),
    ],
)
def test_a_meaning_without_an_equivalent_is_refused(opset, body):
    with pytest.raises(BlockedError, match="layer 'y'"):
        normalize(model_of(body, opset), ModelOptions())


def test_every_revision_that_takes_something_away_has_a_rule():
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain]
    schemas.sort(key=lambda schema: (schema.name, schema.since_version))
    revisions = [(a, b) for a, b in pairwise(schemas) if a.name == b.name and b.since_version > 7]
    uncovered = set()
    for old, new in revisions:
        defaults = {name: attr.value for name, attr in default_attributes(new).items()}
        only_adds = (
            not new.deprecated
            and old.attributes.keys() <= new.attributes.keys()
            and all(defaults.get(k) == attr.value for k, attr in default_attributes(old).items())
            and all(a.name == b.name for a, b in zip(old.inputs[:2], new.inputs, strict=False))
        )
        has_rule = any(rule.before >= new.since_version for rule in RULES.get(new.name, ()))
        if not only_adds and not has_rule:
            uncovered.add(new.name)
    assert uncovered == {"Scan"}  # which is refused in every opset
