"""How `--shape`, `--dim` and `--const` give the inputs their shapes and values."""

import pytest
from support.graphs import noise, normalize_checked, parse

from glowbridge.core.errors import BlockedError, UsageError
from glowbridge.normalize import normalize
from glowbridge.options import InputShape, ModelOptions

PAIR = parse("""g (float[batch, time, 4] x, float[1, batch] gain, int32 rate) => (float[] y) {
    r = Cast<to = 1>(rate)
    g = ReduceSum(gain)
    y = Sum(x, g, r)
}""")


def shapes(network):
    return {value.name: tuple(value.shape) for value in network.model.graph.inputs}


def test_batch_becomes_one_everywhere_with_a_notice():
    network = normalize_checked(PAIR, dims={"time": 3})
    assert shapes(network) == {"x": (1, 3, 4), "gain": (1, 1), "rate": ()}
    assert "batch" in network.notices[0]


def test_a_shape_settles_the_named_dimensions_of_other_inputs():
    network = normalize(PAIR, ModelOptions({"x": InputShape((2, 3, 4))}, constants={"rate": 8.0}))
    assert shapes(network) == {"x": (2, 3, 4), "gain": (1, 2)}
    assert not any("batch" in notice for notice in network.notices)


def test_a_flat_constant_takes_the_declared_shape():
    model = parse("g (float[2, 2] x, float[2, 2] k) => (float[] y) { y = Add(x, k) }")
    network = normalize(model, ModelOptions(constants={"k": [1, 2, 3, 4]}))
    assert network.model.graph.initializers["k"].const_value.numpy().tolist() == [[1, 2], [3, 4]]


def test_weights_listed_as_inputs_are_constants():
    model = parse("g (float[3] x, float[3] w) => (float[] y) { y = Add(x, w) }", w=noise(3))
    assert shapes(normalize_checked(model)) == {"x": (3,)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"z": InputShape((1,))}}, r"'z', but the model has input 'x' \(float32"),
        ({"constants": {"z": 1}}, "--const names 'z'"),
        ({"dims": {"tme": 1}}, "'batch', 'time'"),
        ({"dims": {"time": -1}}, "whole numbers"),
        ({"shapes": {"x": InputShape((1, 4))}}, "has 2 axes"),
        ({"shapes": {"x": InputShape((1, 3, 5))}}, "contradicts axis 2"),
        ({"shapes": {"x": InputShape((1, 3, 4), "int64")}}, "int64 contradicts"),
        ({"shapes": {"x": InputShape((1, 3, 4))}, "dims": {"time": 2}}, "disagree.*'time'"),
        ({"constants": {"rate": [1, 2]}}, "has 2 values"),
        ({"constants": {"rate": 0.5}}, "doesn't fit"),
        ({"constants": {"rate": 2**31}}, "doesn't fit"),
        ({"constants": {"rate": "fast"}}, "doesn't fit"),
    ],
)
def test_flag_mistakes(options, message):
    with pytest.raises(UsageError, match=message):
        normalize(PAIR, ModelOptions(**options))


@pytest.mark.parametrize(
    ("declaration", "remedy"),
    [
        ("float[n] x", "--shape x=N or --dim n=N"),
        ("float[1, ?, 3] x", "--shape x=1xNx3,"),
        ("float[] x", "--shape x="),
    ],
)
def test_open_dimensions_show_the_flag(declaration, remedy):
    with pytest.raises(BlockedError, match=remedy):
        normalize(parse(f"g ({declaration}) => (float[] y) {{ y = Relu(x) }}"), ModelOptions())


@pytest.mark.parametrize("order", ["0, 1, 2", "1, 0, 2"])
def test_a_leading_sequence_axis_is_not_guessed(order):
    text = f"""g (float[?, 2, 3] x) => (float[] y) {{
        t = Transpose<perm = [{order}]>(x)
        y = RNN<hidden_size = 4>(t, w, r)
    }}"""
    model = parse(text, w=noise(1, 4, 3), r=noise(1, 4, 4))
    if order == "0, 1, 2":
        with pytest.raises(BlockedError, match=r"sequence axis.*--shape x=Nx2x3"):
            normalize(model, ModelOptions())
    else:
        assert shapes(normalize_checked(model))["x"] == (1, 2, 3)
