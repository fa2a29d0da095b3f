"""If, Loop and Scan in the built-in back end."""

import numpy as np
import pytest
from support.backend import HOST, form, load_bundle
from support.graphs import assert_close, noise, operators, parse, run, run_network

from glowbridge.backends.builtin import compile_network
from glowbridge.core.errors import BlockedError, InputError
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.normalize import normalize
from glowbridge.normalize.control_flow import MAX_DEPTH
from glowbridge.options import ModelOptions

NESTED = """g (float[4, 9] x, float[5, 9] table, int64[4] rows, float limit)
    => (float[] p, float[] q, float[] a, float[] b, float[] trace, float[] later) {
    shared = Tanh(x)
    start = Neg(x)
    p, q = Loop(trips, yes, start, shared) <body = outer (
        int64 i, bool c, float[] u, float[] v) => (bool go, float[] v, float[] next) {
        mixed = MatMul(u, w)
        scaled = Mul(mixed, shared)
        top = ReduceMax<keepdims = 0>(scaled)
        go = Less(top, limit)
        odd = Cast<to = 9>(i)
        next = If(odd) <
            then_branch = t () => (float[] r) { e = Sigmoid(scaled)  r = Add(e, v) },
            else_branch = f () => (float[] r) { r = Identity(shared) }>
    }>
    first = ReduceMean<axes = [0], keepdims = 0>(p)
    a, b, trace = Scan<num_scan_inputs = 2, scan_input_directions = [1, 0],
        scan_output_axes = [-1], scan_output_directions = [1], body = step (
        float[] s, float[] z, float[] item, int64 row) => (float[9] s2, float[9] z2, float[9] y) {
        found = Gather(table, row)
        sum = Add(found, item)
        s2 = Mul(z, sum)
        z2 = Identity(s)
        y = Softmax(s2)
    }>(first, first, q, rows)
    later = Add(start, shared)
}"""


def network_of(model):
    return normalize(model, ModelOptions(no_state=True))


def nested(trips=6):
    return parse(NESTED, w=noise(9, 9), trips=trips, yes=True)


def feeds(limit=100, row=2):
    rows = np.array([0, -1, row, 4])
    return {"x": noise(4, 9), "table": noise(5, 9), "rows": rows, "limit": np.array(limit, "f")}


@pytest.mark.parametrize("build", [HOST, form("size", cc="g++ -Wall -Wextra -Werror")])
def test_loops_and_branches_run_as_in_onnx_runtime(build):
    model = nested()
    bundle = load_bundle(network_of(model), build)
    results = [bundle.run(feeds(limit)) for limit in (100, -100)]
    for limit, result in zip((100, -100), results, strict=True):
        assert_close(result, run(model, feeds(limit)))
    assert not np.allclose(results[0]["p"], results[1]["p"])
    with pytest.raises(InputError, match="5"):
        bundle.run(feeds(row=5))


def test_they_are_still_plain_onnx_when_normalized():
    network = network_of(nested())
    for each in (unroll(network), network):
        assert_close(run_network(each, feeds()), run(nested(), feeds()))


def test_more_trips_take_no_more_code_or_memory():
    few, many = (compile_network(network_of(nested(trips)), HOST) for trips in (200, 200_000))
    assert abs(many.code_size - few.code_size) < 64
    assert many.activations_size == few.activations_size


def test_a_loop_that_builds_a_sequence_is_unrolled():
    model = parse(
        """g (float[3, 2] x) => (float[] y) {
            none = SequenceEmpty()
            all = Loop(trips, yes, none) <body = b (int64 i, bool c, seq(float[]) s)
                => (bool go, seq(float[]) more) {
                go = Identity(c)
                row = Gather(x, i)
                more = SequenceInsert(s, row, front)
            }>
            fewer = SequenceErase(all)
            y = ConcatFromSequence<axis = 0>(fewer)
        }""",
        trips=3,
        yes=True,
        front=0,
    )
    network, given = network_of(model), {"x": noise(3, 2)}
    assert "Loop" not in operators(network)
    assert_close(run_network(network, given), run(model, given))


def loop(trips, body, outputs="y"):
    return f"""{outputs} = Loop({trips}, flag, x) <body = b (int64 i, bool c, float[] v)
        => (bool c, {", ".join(["float[] w"] * len(outputs.split(",")))}) {{ {body} }}>"""


def branch(then, name="y"):
    return f"""{name} = If(flag) <then_branch = t () => (float[] {name}t) {{ {then} }},
        else_branch = e () => (float[] {name}e) {{ {name}e = Neg(x) }}>"""


def deep(levels, name="y"):
    return branch(deep(levels - 1, f"{name}t"), name) if levels else f"{name} = Abs(x)"


def with_body(text):
    return parse(f"g (float[3] x, bool flag, int64 n) => (float[] y) {{ {text} }}", three=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (loop("n", "w = Abs(v)"), "trip count is not a constant"),
        (loop("three", "w = Concat<axis = 0>(v, v)"), "change from one trip to the next"),
        (loop("three", "w = Abs(v)", "z, y"), "can stop early"),
        (loop("three", "w = vendor.Warp(v)"), "inside it, layer .*Warp"),
        (
            branch("yt = Concat<axis = 0>(x, x)"),
            "change from one branch to the other.*'flag' with --const",
        ),
        (loop("three", "w = RandomNormalLike(v)"), "random numbers inside a loop"),
        (deep(MAX_DEPTH + 1), f"limit of {MAX_DEPTH}"),
    ],
    ids=range(7),
)
def test_what_has_no_fixed_shape_or_bound_is_refused(text, message):
    with pytest.raises(BlockedError, match=message):
        compile_network(network_of(with_body(text)), HOST)


def test_branches_nest_up_to_the_limit():
    bundle = load_bundle(network_of(with_body(deep(MAX_DEPTH))))
    x = noise(3)
    for flag, expected in ((True, abs(x)), (False, -x)):
        assert_close(bundle.run(x=x, flag=np.array(flag), n=np.array(0)), {"y": expected})
