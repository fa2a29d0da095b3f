"""`--layout nhwc` transposes the image inputs and outputs, and no others."""

import pytest
from support.backend import HOST
from support.graphs import assert_close, draw_inputs, noise, operators, parse, run, run_network

import glowbridge
from glowbridge.backends.builtin.ir.expressions import Load
from glowbridge.backends.builtin.ir.primitives import Map
from glowbridge.backends.builtin.lower import lower
from glowbridge.backends.builtin.passes.fusion import fuse
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

WEIGHTS = {
    "w": noise(12, 3, 3, 3),
    "deep": noise(12, 12, 3, 3),
    "grey": noise(12, 1, 3, 3),
    "each": noise(12, 1, 3, 3, seed=1),
    "mean": noise(1, 3, 1, 1),
    "W": noise(1, 7, 8),
    "R": noise(1, 7, 7),
    "plane": [1, 1, 9, 10],
    "rows": [1, 3, 32, 7],
    "steps": [7, 12, 8],
    "blocks": [1, 3, 2, 2, 7, 8],
    "picture": [1, 3, 14, 16],
}


def model(body, x="1, 3, 9, 10"):
    return parse(f"g (float[{x}] x) => (float[] y) {{ {body} }}", **WEIGHTS)


def converted(given):
    """The network, once it is shown to compute the same with transposed ends."""
    network = normalize(given, ModelOptions(layout="nhwc"))

    def moved(arrays, order):
        return {
            k: a.transpose(order) if k in network.channels_last else a for k, a in arrays.items()
        }

    feeds = draw_inputs(network)
    expected = moved(run(given, moved(feeds, (0, 3, 1, 2))), (0, 2, 3, 1))
    assert_close(run_network(network, feeds), expected)
    return network


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        (model("c = Sub(x, mean) d = Conv(c, w) y = Sigmoid(d)"), {"x", "y"}),
        (model("t = Transpose<perm = [0, 3, 1, 2]>(x) y = Conv(t, w)", "1, 9, 10, 3"), {"y"}),
        (model("t = Reshape(x, plane) y = Conv(t, grey)", "1, 9, 10, 1"), {"y"}),
        (model("c = Conv(x, w) t = Transpose<perm = [0, 2, 3, 1]>(c) y = Relu(t)"), {"x"}),
        (model("c = Conv(x, w) s = Reshape(c, steps) y = RNN<hidden_size = 7>(s, W, R)"), {"x"}),
        (
            model("""c = Conv(x, w) q = Reshape(c, rows) k = Transpose<perm = [0, 1, 3, 2]>(q)
                scores = MatMul(q, k) y = Softmax(scores)"""),
            {"x"},
        ),
        (
            model("""c = Conv(x, w) b = Reshape(c, blocks)
                t = Transpose<perm = [0, 1, 4, 2, 5, 3]>(b) y = Reshape(t, picture)"""),
            {"x", "y"},
        ),
    ],
    ids=["plain", "last in", "grey last in", "last out", "sequence", "attention", "pixel shuffle"],
)
def test_only_channels_first_images_change(given, changed):
    network = converted(given)
    assert network.channels_last == changed
    for name in changed:
        assert any(f"{name!r} is now channels-last" in notice for notice in network.notices)


def test_a_model_that_is_channels_last_is_left_alone():
    body = """t = Transpose<perm = [0, 3, 1, 2]>(x) c = Conv(t, w)
        y = Transpose<perm = [0, 2, 3, 1]>(c)"""
    network = converted(model(body, "1, 9, 10, 3"))
    assert operators(network) == ["Transpose", "Conv", "Transpose"]
    assert [notice.endswith("channels-last already.") for notice in network.notices] == [True] * 2


def test_state_keeps_its_layout():
    text = """g (float[1, 3, 9, 10] x, float[1, 12, 7, 8] h) => (float[] y, float[] h_out) {
        c = Conv(x, w) h_out = Add(c, h) y = Relu(h_out)
    }"""
    assert converted(parse(text, **WEIGHTS)).channels_last == {"x", "y"}


@pytest.mark.parametrize(
    "given",
    [
        model("y = Conv(x, w)"),
        model("c = Sub(x, mean) d = Conv(c, w) s = Sigmoid(d) y = Mul(d, s)"),
        model("c = Conv(x, deep) y = MaxPool<kernel_shape = [2, 2]>(c)", "1, 12, 9, 10"),
        model("c = Conv<group = 12, pads = [1, 1, 1, 1]>(x, each) y = Add(c, x)", "1, 12, 9, 10"),
    ],
)
def test_no_transposing_pass_is_left_in_a_bundle(given):
    def transposing(network):
        return [
            primitive
            for primitive in fuse(lower(network), HOST)
            for view in primitive.reads()
            if isinstance(primitive, Map) and not view.is_constant
            if isinstance(primitive.expr, Load) or view.memory_order != primitive.out.memory_order
        ]

    assert not transposing(converted(given))


def test_without_the_layout_there_is_such_a_pass():
    network = normalize(model("y = Conv(x, deep)", "1, 12, 9, 10"), ModelOptions())
    first, *_ = fuse(lower(network), HOST)
    assert isinstance(first, Map)
    assert isinstance(first.expr, Load)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [("1, 3, h, w", "1x3x9x10"), ("1, 3, h, w", "1x9x10x3"), ("?, ?, ?, ?", "1x9x10x3")],
)
def test_the_shape_is_taken_in_the_order_that_fits(declared, shape, caplog):
    given, image = model("y = Conv(x, w)", declared), noise(1, 3, 9, 10)
    with caplog.at_level("INFO", "glowbridge"):
        bundle = glowbridge.compile(given, shape=f"x={shape}", layout="nhwc")
    assert "verification passed" in caplog.text
    expected = run(given, {"x": image})["y"].transpose(0, 2, 3, 1)
    assert_close(bundle.run(x=image.transpose(0, 2, 3, 1)), {"y": expected})
