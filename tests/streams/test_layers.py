"""Layers that the random graphs lack, the refusals, and the advice for a causal model."""

import numpy as np
import pytest
from support.graphs import assert_close, noise, parse, run
from support.stream_graphs import END, Stepper, step_network

import glowbridge
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.graph.streams import History, is_history
from glowbridge.runtime.streams import run_signal

WEIGHTS = {
    "w": noise(2, 2, 3),
    "matrix": noise(2, 2),
    "gates": noise(1, 6, 2),
    "both": noise(2, 2, 2),
    "table": noise(1, 2, 24),
    "counts": np.arange(1, 25, dtype=np.float32),
    "envelope": np.array([5, 4, *[2, 3] * 10, 7, 6], np.float32),
    "zeros": np.zeros((1, 2, 2), np.float32),
    "frames": np.arange(0, 20, 2)[:, None] + np.arange(5),
    "signals": np.array([2, -1, 1]),
    "sides": np.array([0, 4, 0, 0, 4, 0]),
    "hann": np.hanning(9)[:8].astype(np.float32),
    "canvas": np.array([1, 24]),
    "patch": np.array([1, 2]),
    "silence": np.zeros((14, 1, 2), np.float32),
    "places": (np.arange(0, 12, 2)[:, None] + np.arange(4)).reshape(-1, 1),
    "thrice": np.array([1, 1, 3]),
    "twice": np.arange(48) // 2,
    "factors": np.array([1, 1, 2], np.float32),
    **{f"i{n}": np.array([n]) for n in range(3)},
    **{"minus": np.array([-1]), "end": np.array([END]), "two": np.array(2)},
}


def model_of(body, length="T", inputs="", outputs="", **weights):
    text = f"net (float[1, 2, {length}] x{inputs}) => (y{outputs}) {{\n{body}\n}}"
    used = {name: x for name, x in {**WEIGHTS, **weights}.items() if name in body}
    return parse(text.replace("(y", "(float[] y", 1), 20, **used)


def streamed(model, block=4, **flags):
    return step_network(model, **{"stream": {"x": -1}, "shape": {"x": (1, 2, block)}, **flags})


def check(model, inputs, **flags):
    network = streamed(model, **flags)
    found = Stepper(network).signal(inputs, np.random.default_rng(0))
    expected = run(model, inputs)
    assert_close(found, {name: expected[name] for name in found})
    return network


FIXED = {
    "running mean": ("s = CumSum(x, two) y = Div(s, counts)", 0),
    "envelope": (
        "s = Conv<pads=[1, 1], strides=[2]>(x, w) u = Resize(s, , factors) y = Div(u, envelope)",
        2,
    ),
    "zeros in front": ("p = Concat<axis=2>(zeros, x) y = Conv(p, w)", 0),
    "unfold": ("y = Gather<axis=2>(x, frames)", 2),
    "reflected spectrogram": (
        """r = Reshape(x, signals) p = Pad<mode="reflect">(r, sides) y = STFT(p, two, hann)""",
        1,
    ),
    "fold": (
        "y = Col2Im<strides=[1, 1], pads=[0, 1, 0, 0]>(x, canvas, patch)",
        1,
    ),
    "frames added by index": (
        't = Transpose<perm=[2, 0, 1]>(x) y = ScatterND<reduction="add">(silence, places, t)',
        0,
    ),
    "ends repeated": (
        """a = Slice(x, i0, i1, i2) b = Slice(x, minus, end, i2) f = Tile(a, thrice)
        p = Concat<axis=2>(f, x, b) c = Conv(p, w) y = Conv(c, w)""",
        1,
    ),
    "pre-emphasis": (
        """a = Slice(x, i1, end, i2) b = Slice(x, i0, minus, i2) d = Sub(a, b)
        f = Slice(x, i0, i1, i2) y = Concat<axis=2>(f, d)""",
        0,
    ),
    "repeat": ("y = Gather<axis=2>(x, twice)", 0),
    "difference": ("a = Slice(x, i1, end, i2) b = Slice(x, i0, minus, i2) y = Sub(a, b)", 1),
    "einsum": ('y = Einsum<equation="oc,...ct->...to">(matrix, x)', 0),
    "weights first": ("y = MatMul(matrix, x)", 0),
    "attention within a frame": (
        "a = Transpose<perm=[2, 1, 0]>(x) b = Transpose<perm=[2, 0, 1]>(x) y = MatMul(a, b)",
        0,
    ),
    "time as a recurrent layer's batch": (
        """t = Transpose<perm=[0, 2, 1]>(x)
        y = RNN<hidden_size=2, direction="bidirectional">(t, both, both)""",
        0,
    ),
}


@pytest.mark.parametrize("case", FIXED)
def test_a_model_of_a_fixed_length_streams(case):
    body, delay = FIXED[case]
    network = check(model_of(body, 24), {"x": noise(1, 2, 24)})
    assert network.stream.outputs["y"].delay == delay


def test_a_running_mean_goes_on_past_the_length_of_its_export():
    x = noise(1, 2, 100)
    stepper = Stepper(streamed(model_of(FIXED["running mean"][0], 24)))
    found = stepper.signal({"x": x}, np.random.default_rng(0))["y"]
    np.testing.assert_allclose(found, x.cumsum(2) / np.arange(1, 101), atol=1e-6)


def test_other_inputs_are_streamed_at_their_own_rate_or_hold_throughout():
    body = """p = Pad(x, pads) g = Mul(p, gain) c = Conv(g, w)
        u = Resize(slow, , factors) shape = Shape(x) e = Expand(gain, shape)
        y = Concat<axis=1>(c, u, e)"""
    others = ", float[1, 2, S] slow, float[1, 2, 1] gain"
    model = model_of(body, inputs=others, pads=np.array([0, 0, 2, 0, 0, 0]))
    inputs = {"x": noise(1, 2, 40), "slow": noise(1, 2, 20), "gain": noise(1, 2, 1)}
    shapes = {"x": (1, 2, 4), "slow": (1, 2, 2)}
    assert check(model, inputs, stream={"x": 2, "slow": 2}, shape=shapes).stream.multiple == 2


def test_a_state_that_the_model_passes_starts_from_its_reset_value():
    body = """c = Conv<pads=[1, 1]>(x, w) t = Transpose<perm=[2, 0, 1]>(c)
        y, h_out = GRU<hidden_size=2>(t, gates, gates, , , h)"""
    model = model_of(body, inputs=", float[1, 1, 2] h", outputs=", float[1, 1, 2] h_out")
    check(model, {"x": noise(1, 2, 30), "h": np.zeros((1, 1, 2), np.float32)})


def test_a_causal_model_needs_only_its_history():
    body = "a = Conv<pads=[8, 8], dilations=[4]>(x, w) b = Slice(a, i0, chomp, i2) y = Add(b, x)"
    network = streamed(model_of(body, chomp=np.array([-8])))
    assert [History.of(node).size for node in network.model.graph if is_history(node)] == [8]
    assert (network.states, network.stream.ended) == ((), None)


def test_a_block_may_be_shorter_than_an_unpadded_model_needs():
    model = model_of("a = Conv<dilations=[40]>(x, w) y = Conv<dilations=[9]>(a, w)")
    output = check(model, {"x": noise(1, 2, 120)}, block=2).stream.outputs["y"]
    assert (output.delay, output.tail) == (98, 0)


REFUSED = {
    "m = ReduceMean(x, i2) y = Sub(x, m)": "'m'.* whole time axis",
    "y = Softmax(x)": "'y'.* whole time axis",
    "y = GlobalAveragePool(x)": "'y'.* whole time axis",
    "t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(t, x)": "'y'.* with every other",
    "t = Transpose<perm=[2, 0, 1]>(x)"
    ' y = RNN<hidden_size=2, direction="bidirectional">(t, both, both)': "'y'.* backwards",
    "t = Transpose<perm=[2, 0, 1]>(x) a, y = GRU<hidden_size=2>(t, gates, gates)": "at the end",
    "y = CumSum<reverse=1>(x, two)": "'y'.* backwards",
    "y = Slice(x, minus, end, i2)": "'y'.* one position",
    "y = Concat<axis=2>(x, x)": "'y'.* joins tensors along time",
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , factors)': (
        "'y'.* align_corners"
    ),
    "s = Shape<start=2>(x) n = Cast<to=1>(s) y = Div(x, n)": "'y'.* depends on the length",
    "y = Slice(x, i0, i2, i2)": "'y'.* depends on the length",
    "y = Flatten(x)": "output 'y'.* time together with another",
}


@pytest.mark.parametrize("body", REFUSED)
def test_a_layer_that_cannot_stream_is_named_with_the_reason(body):
    with pytest.raises(ModelError, match=REFUSED[body]):
        streamed(model_of(body))


def test_a_table_of_positions_is_refused():
    with pytest.raises(ModelError, match=r"'y'.* its own value for each position"):
        streamed(model_of("y = Add(x, table)", 24))


@pytest.mark.parametrize(
    ("length", "flags", "message"),
    [
        ("T", {"stream": {"x": 3}}, "'x' has 3 dimensions.* from 0 to 2, or -1"),
        ("T", {"stream": {"audio": 2}}, "names 'audio', but the model's inputs are 'x'"),
        ("T", {"block": 6}, "multiple of 4 .* has 6. Give it 8, with --shape x=1x2x8"),
        ("T", {"shape": {}}, "largest block, with --shape x=1x2xN"),
        ("T", {"stream": {}, "window": 8}, "--window needs --stream"),
        (24, {"window": 20}, "fixed at 24 positions"),
    ],
)
def test_a_wrong_flag_gets_the_fix(length, flags, message):
    with pytest.raises(UsageError, match=message):
        streamed(model_of("y = Conv<pads=[2, 0], strides=[4]>(x, w)", length), **flags)


def test_the_glow_back_end_says_what_to_use():
    with pytest.raises(UsageError, match="Leave out --backend glow"):
        glowbridge.compile(model_of("y = Relu(x)", 8), stream={"x": 2}, backend="glow")


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("y = Conv<pads=[2, 0]>(x, w)", ["--stream x=2."]),
        ("c = Conv<pads=[2, 2]>(x, w) y = Slice(c, i0, chomp, i2)", ["--stream x=2."]),
        ("c = Conv<pads=[2, 0]>(x, w) y = ReduceMean(c, i2)", ["--stream x=2 --window N."]),
        ("y = Conv<pads=[1, 1]>(x, w)", []),
    ],
)
def test_a_causal_model_is_told_the_flag(body, flags):
    notices = step_network(model_of(body, 8, chomp=np.array([-2]))).notices
    assert [notice.partition("add ")[2] for notice in notices] == flags


@pytest.mark.parametrize(("axis", "count"), [(0, 1), (2, 0)])
def test_a_stream_that_carries_nothing_says_so(axis, count):
    notices = step_network(model_of("y = Conv<pads=[2, 0]>(x, w)", 8), stream={"x": axis}).notices
    assert sum("nothing is carried" in notice for notice in notices) == count


def test_a_stream_is_right_after_more_positions_than_an_int32_counts():
    body = """c = Conv<pads=[1, 1]>(x, w) p = Pad<mode="reflect">(c, front) y = Conv(p, w)"""
    model, x = model_of(body, front=np.array([0, 0, 2, 0, 0, 0])), noise(1, 2, 40)
    stepper, steps = Stepper(streamed(model)), []
    for start in range(0, 40, 4):
        if start == 16:  # The next steps take the counter through 2**32.
            stepper.state["stream_position"] = np.array([2**32 - 8])
        steps.append(stepper.step({"x": x[..., start : start + 4]})["y"])
    steps.append(stepper.step({"x": x[..., :4]}, ended=1)["y"])
    delay = stepper.stream.outputs["y"].delay
    found = np.concatenate(steps, 2)[..., delay : delay + 40]
    np.testing.assert_allclose(found, run(model, {"x": x})["y"], atol=1e-5)


@pytest.mark.slow
def test_a_dilated_layer_that_repeats_its_edge_copies_only_its_taps():
    body = """p = Pad<mode="edge">(x, front) y = Conv<dilations=[500]>(p, w)"""
    model, x = model_of(body, front=np.array([0, 0, 1000, 0, 0, 0])), noise(1, 2, 2400)
    bundle = glowbridge.compile(model, stream={"x": 2}, shape={"x": (1, 2, 4)})
    found = run_signal(bundle, {"x": x}, [3, 4, 1] * 300)
    assert_close(found, run(model, {"x": x}))
    assert bundle.manifest.memory.activations < 1000


@pytest.mark.slow
def test_counting_positions_needs_no_library_on_a_microcontroller():
    body = """p = Pad<mode="reflect">(x, front) c = Conv<pads=[1, 1], strides=[3]>(p, w)
        s = CumSum(c, two) y = Conv<pads=[1, 1]>(s, w)"""
    model = model_of(body, front=np.array([0, 0, 3, 0, 0, 3]))
    flags = {"stream": {"x": 2}, "shape": {"x": (1, 2, 12)}, "target": "cortex-m4"}
    assert glowbridge.compile(model, verify=False, **flags).manifest.library_calls == ()
