"""Pairing and lifting state, and proving that short steps equal one long run."""

import numpy as np
import pytest
from support.graphs import assert_close, noise, normalize_checked, parse, run, run_network

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.normalize import normalize
from glowbridge.normalize.state.naming import names_match
from glowbridge.options import ModelOptions

WEIGHTS = {
    "w": noise(1, 16, 4),
    "r": noise(1, 16, 4, seed=1),
    "gw": noise(1, 12, 4),
    "gr": noise(1, 12, 4, seed=1),
    "learned": noise(1, 1, 4),
    "dense": noise(4, 4),
    "point": noise(4, 4, 1),
    "wide": noise(4, 4, 3),
    "table": noise(50, 1, 4),
    "place": np.int64([[0, 0]]),
    "rows": np.int64([-1, 4]),
    "minus_one": np.int64(-1),
    **{name: np.int64([n]) for name, n in [("i0", 0), ("i1", 1), ("i2", 2), ("end", 2**62)]},
    "back2": np.int64([-2]),
}
LSTM = "LSTM<hidden_size = 4>"


def model_of(inputs, outputs, body):
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    return parse(f"g ({inputs}) => ({results}) {{ {body} }}", **WEIGHTS)


def pairs(network):
    return {state.input: state.output for state in network.states}


STACK = model_of(
    "float[t, 1, 4] x",
    "y last",
    f"""a = {LSTM}(x, w, r, , , learned) b = Squeeze(a, i1)
    c = GRU<hidden_size = 4>(b, gw, gr) d = Squeeze(c, i1)
    y, last = {LSTM}(d, w, r)""",
)


def test_constant_state_is_lifted_under_the_documented_names():
    network = normalize_checked(STACK, dims={"t": 2})
    names = ["lstm_h", "lstm_c", "gru_h", "lstm1_h", "lstm1_c"]
    assert [value.name for value in network.model.graph.inputs] == ["x", *names]
    outputs = [value.name for value in network.model.graph.outputs]
    assert outputs == ["y", "last", *(f"{name}_out" for name in names)]
    assert pairs(network) == {name: f"{name}_out" for name in names}
    np.testing.assert_array_equal(network.states[0].reset, WEIGHTS["learned"])
    assert [state.lifted_from for state in network.states] == ["a", "a", "c", "y", "y"]


def test_lifting_can_be_turned_off():
    assert normalize_checked(STACK, dims={"t": 2}, no_state=True).states == ()


def test_lifted_names_avoid_the_models_own():
    model = model_of("float[2, 1, 4] lstm_h", "lstm_c_out", f"lstm_c_out = {LSTM}(lstm_h, w, r)")
    assert pairs(normalize_checked(model)) == {"lstm_h_1": "lstm_h_1_out", "lstm_c": "lstm_c_out_1"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('y = LSTM<hidden_size = 4, direction = "reverse">(x, w, r)', "backwards"),
        (f"y = {LSTM}(x, w, r, , , h)", "only a part"),
        (f"a, h_out = GRU<hidden_size = 4>(x, gw, gr, , , h) y = {LSTM}(x, w, r)", "of its own"),
    ],
)
def test_layers_that_are_left_alone_are_reported(body, reason):
    outputs = "y h_out" if "h_out" in body else "y"
    network = normalize_checked(model_of("float[2, 1, 4] x, float[1, 1, 4] h", outputs, body))
    assert not any(state.lifted_from for state in network.states)
    assert not network.streamable
    assert any("layer 'y'" in notice and reason in notice for notice in network.notices)


HALVES = f"h = Slice(s, i0, i1, i0) c = Slice(s, i1, i2, i0) y, p, q = {LSTM}(x, w, r, , , h, c)"


@pytest.mark.parametrize(
    ("body", "is_paired"),
    [
        (f"{HALVES} o = Concat<axis = 0>(p, q)", True),
        (f"{HALVES} o = Concat<axis = 0>(q, p)", False),
        (f"{HALVES} o = Concat<axis = 0>(p, c)", False),
        ("j = Concat<axis = 0>(s, x) o = Slice(j, back2, end, i0) y = Neg(j)", True),
        (
            "n = Slice(x, i0, i1, i0) k = Slice(s, i1, end, i0) "
            "o = Concat<axis = 0>(k, n) y = Neg(x)",
            True,
        ),
        ("k = Slice(s, i1, end, i0) o = Concat<axis = 0>(k, learned) y = Neg(x)", False),
        ("n = ReduceMax<axes = [0], keepdims = 0>(x) o = ScatterND(s, place, n) y = Neg(x)", True),
        ("o = Tanh(s) y = Neg(x)", False),
    ],
)
def test_the_graph_pairs_only_a_whole_state(body, is_paired):
    network = normalize_checked(model_of("float[3, 1, 4] x, float[2, 1, 4] s", "y o", body))
    assert pairs(network) == ({"s": "o"} if is_paired else {})
    assert any("--state s=o" in notice for notice in network.notices) != is_paired


@pytest.mark.parametrize(
    "body",
    [
        "kept_out = Identity(kept)",
        "wide_kept = Cast<to = 11>(kept) kept_out = Cast<to = 1>(wide_kept)",
        "row = Unsqueeze(kept, i0) kept_out = Squeeze(row, i0)",
    ],
)
def test_an_input_that_is_merely_returned_is_not_state(body):
    model = model_of("float[3, 4] x, float[4] kept", "y kept_out", f"y = Mul(x, kept) {body}")
    network = normalize_checked(model)
    assert not network.states and not any("kept" in notice for notice in network.notices)


@pytest.mark.parametrize(("name", "is_offered"), [("ids", False), ("previous", True)])
def test_a_returned_input_is_offered_only_to_a_name_that_suggests_state(name, is_offered):
    body = f"both = Mul({name}, mask) y = ReduceSum(both) copy = Identity(mask)"
    network = normalize_checked(model_of(f"float[4] {name}, float[4] mask", "y copy", body))
    assert any(f"--state {name}=copy" in notice for notice in network.notices) == is_offered


def test_one_notice_covers_all_candidates_and_the_only_data_input_gets_none():
    assert not normalize_checked(model_of("float[4] x", "y z", "y = Neg(x) z = Abs(x)")).notices
    model = model_of("float[4] a, float[4] b, float[4] c", "y", "y = Sum(a, b, c)")
    [notice] = normalize_checked(model).notices
    assert notice.endswith("c=y. The same goes for 'a' (--state a=y), 'b' (--state b=y).")


def test_the_only_input_of_a_dense_model_is_not_state():
    assert not normalize_checked(model_of("float[4] x", "x_out", "x_out = MatMul(x, dense)")).states


def test_the_only_input_and_output_are_not_offered_as_state():
    assert not normalize_checked(model_of("float[4] x", "y", "y = Tanh(x)")).notices


def test_states_of_one_shape_are_not_crossed_whatever_their_order_and_names():
    inputs = "float[3, 1, 4] x, float[1, 1, 4] a, float[1, 1, 4] b"
    model = model_of(inputs, "y a_out b_out", f"y, b_out, a_out = {LSTM}(x, w, r, , , a, b)")
    assert pairs(normalize_checked(model)) == {"a": "b_out", "b": "a_out"}


@pytest.mark.parametrize(
    "names",
    [
        "x x_out",
        "past present",
        "past_key_values.3.key present.3.key",
        "state stateN",
        "h0 hn",
        "c_0 c_n",
        "state_in state_out",
        "cache newCache",
    ],
)
def test_names_that_pair(names):
    assert names_match(*names.split())


@pytest.mark.parametrize(
    "names",
    [
        "input output",
        "input_1 output_1",
        "audio_in audio_out",
        "h c_out",
        "past_0 present_1",
        "x y",
        "attention_mask attention_mask_out",
    ],
)
def test_names_that_do_not(names):
    assert not names_match(*names.split())


def test_names_and_flags_pair_what_the_graph_does_not():
    inputs = "float[4] x, float[4] level, float[4] other"
    model = model_of(inputs, "level_out sum", "level_out = Max(x, level) sum = Add(x, other)")
    assert pairs(normalize_checked(model)) == {"level": "level_out"}
    flagged = normalize_checked(model, state_pairs={"other": "sum"})
    assert pairs(flagged) == {"level": "level_out", "other": "sum"}
    assert not any("--state" in notice for notice in flagged.notices)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"z": "y"}, "no input 'z'.*'x'"),
        ({"x": "z"}, "no output 'z'"),
        ({"x": "y"}, "keeps its shape"),
    ],
)
def test_wrong_state_flags(flags, message):
    with pytest.raises(UsageError, match=message):
        normalize(STACK, ModelOptions(dims={"t": 2}, state_pairs=flags))


def around_lstm(before, after):
    body = f"{before} steps = {LSTM}(a, w, r) b = Squeeze(steps, i1) {after}"
    return model_of("float[t, 1, 4] x", "y", body)


CHANNELS = "c = Transpose<perm = [1, 2, 0]>(b)"


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize(
    ("before", "after", "axis"),
    [
        ("a = MatMul(x, dense)", "n = Softmax(b) y = Add(n, x)", 0),
        ("a = Mul(x, learned)", f"{CHANNELS} y = Conv(c, point)", 2),
        ("a = Relu(x)", "f = Reshape(b, rows) y = Gemm(f, dense)", 0),
        ("a = Relu(x)", "y = Gather(b, minus_one)", None),
        ("a = Relu(x)", 'y = Einsum<equation = "tbi,ih->bth">(b, dense)', 1),
    ],
)
def test_short_steps_equal_one_long_run(before, after, axis, length):
    model = around_lstm(before, after)
    network = normalize(model, ModelOptions(dims={"t": length}))
    assert network.streamable
    assert network.stream_axes == {"x": 0} | ({} if axis is None else {"y": axis})
    x, state, results = noise(4 * length, 1, 4), {}, []
    for piece in np.split(x, 4):
        outputs = run_network(network, {"x": piece, **state})
        state = {name: outputs[output] for name, output in pairs(network).items()}
        results.append(outputs["y"])
    joined = results[-1] if axis is None else np.concatenate(results, axis)
    assert_close({"y": joined}, run(model, {"x": x}))


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize(
    ("before", "after", "culprit"),
    [
        ("a = Softmax<axis = 0>(x)", "y = Neg(b)", "a"),
        ("a = Neg(x)", "y = ReduceMean<axes = [0]>(b)", "y"),
        ("a = Neg(x)", f"{CHANNELS} y = Conv<pads = [1, 1]>(c, wide)", "y"),
        ("a = Neg(x)", "y = Gather(b, i0)", "y"),
        ("a = Neg(x)", 'y = Einsum<equation = "tbi,ih->bh">(b, dense)', "y"),
        ("a = Neg(x)", "z = Gather(b, minus_one) y = Add(b, z)", "y"),
        ("n = Shape<end = 1>(x) p = Slice(table, i0, n) a = Add(x, p)", "y = Neg(b)", "a"),
    ],
)
def test_the_layer_that_mixes_time_is_named(before, after, culprit, length):
    model = around_lstm(before, after)
    network = normalize(model, ModelOptions(dims={"t": length}))
    assert not network.states and not network.streamable and not network.stream_axes
    notice = network.notices[0]
    assert "each call starts afresh in layer 'steps'" in notice
    assert f"since layer '{culprit}'" in notice and "--carry-state steps" in notice

    asked = normalize(model, ModelOptions(dims={"t": length}, carry_state=("steps",)))
    assert list(pairs(asked)) == ["lstm_h", "lstm_c"] and not asked.streamable
    assert any(f"one long run: layer '{culprit}'" in notice for notice in asked.notices)


def test_asking_for_an_unknown_layer_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"--carry-state other: .* 'a', 'c', 'y'"):
        normalize(STACK, ModelOptions(dims={"t": 2}, carry_state=("other",)))


def test_plain_onnx_keeps_the_pairs_and_their_reset_values():
    network = normalize(STACK, ModelOptions(dims={"t": 2}))
    again = normalize(to_onnx(unroll(network)), ModelOptions())
    assert pairs(again) == pairs(network)
    np.testing.assert_array_equal(again.states[0].reset, WEIGHTS["learned"])


@pytest.mark.parametrize("mark", ["!", "CAM=", "AAAA"])
def test_a_damaged_reset_value_is_refused(mark):
    model = to_onnx(normalize(STACK, ModelOptions(dims={"t": 2})))
    model.graph.input[1].metadata_props[1].value = mark
    with pytest.raises(ModelError, match="'lstm_h'"):
        normalize(model, ModelOptions())


def test_the_first_turn_of_an_unrolled_loop_is_not_taken_for_its_state():
    model = parse(
        """g (float[1,1,3] a, float[1,1,3] b) => (float[1,1,1,4] y) {
          first, h = RNN<hidden_size = 4>(a, W, R)
          y = RNN<hidden_size = 4>(b, W, R_again, "", "", h)
        }""",
        W=noise(1, 4, 3),
        R=noise(1, 4, 4),
        R_again=noise(1, 4, 4),
    )
    network = normalize_checked(model)
    assert not network.states
    assert "first turn of a loop" in network.notices[0]


@pytest.mark.parametrize("knob", ["", ", float[1] gain"])
def test_a_result_named_after_its_input_is_not_taken_for_state(knob):
    scaled = "Mul(audio, gain)" if knob else "Neg(audio)"
    body = f"scaled = {scaled} y = {LSTM}(scaled, w, r) audio_out = Squeeze(y, i1)"
    network = normalize_checked(model_of(f"float[3, 1, 4] audio{knob}", "audio_out", body))
    assert pairs(network) == {"lstm_h": "lstm_h_out", "lstm_c": "lstm_c_out"}
