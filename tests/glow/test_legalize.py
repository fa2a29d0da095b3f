"""Legalization without Glow: the same results under ONNX Runtime, in forms that Glow reads."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto
from support.glow_cases import CASES, feeds_for, graph
from support.graphs import assert_close, run

from glowbridge.backends.glow import legalize, legalize_for_export
from glowbridge.backends.glow.legalization import STATUS
from glowbridge.core.errors import BlockedError
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

F, INT, B, LONG = TensorProto.FLOAT, TensorProto.INT32, TensorProto.BOOL, TensorProto.INT64
WINDOW = "kernel_shape strides pads"

# From Glow's importer and its CPU kernels: the types of the data, the ranks, and the attributes
# that it honours. Where None stands, any rank from 1 to 6 will do.
FORMS = {
    **dict.fromkeys(("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg"), ({F}, None, "")),
    **dict.fromkeys(("Reciprocal", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh"), ({F}, None, "")),
    **dict.fromkeys(("Sub", "Max", "Min", "Pow", "Clip", "Where"), ({F}, None, "")),
    **dict.fromkeys(("Add", "Mul", "Div", "Less", "Equal", "Slice"), ({F, INT}, None, "")),
    **dict.fromkeys(("And", "Or", "Xor", "Not"), ({B}, None, "")),
    **dict.fromkeys(("Reshape", "Identity"), ({F, INT, B, LONG}, None, "")),
    **dict.fromkeys(("ArgMax", "ArgMin"), ({F}, None, "axis")),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), ({F, INT}, None, "axes")),
    **dict.fromkeys(("Conv", "ConvTranspose"), ({F}, {4}, f"{WINDOW} dilations group")),
    "AveragePool": ({F}, {4}, f"{WINDOW} count_include_pad"),
    "Cast": ({F, INT, B, LONG}, None, "to"),
    "Concat": ({F, INT, B}, None, "axis"),
    "ConstantOfShape": ({LONG}, {1}, "value"),
    "Gather": ({F, INT}, None, "axis"),
    "GlobalAveragePool": ({F}, {4}, ""),
    "LeakyRelu": ({F}, None, "alpha"),
    "MatMul": ({F}, {2, 3}, ""),
    "MaxPool": ({F}, {4}, WINDOW),
    "ReduceSum": ({F}, None, "axes"),
    "Softmax": ({F}, {2}, "axis"),
    "Tile": ({F, INT, B}, None, ""),
    "Transpose": ({F, B}, None, "perm"),
}
CASTS = {(INT, F), (F, INT), (B, F), (B, INT), (LONG, INT), (INT, LONG)}
CONSTANT_OPERANDS = {"Clip": 3, "Reshape": 2, "Slice": 4, "Tile": 2}


def network_of(model):
    return normalize(model, ModelOptions(no_state=True))


def proto_of(legal):
    return ir.to_proto(legal.model)


def assert_importer_forms(model):
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 11)]
    g = model.graph
    constants = {t.name: (t.data_type, list(t.dims)) for t in g.initializer}
    computed = {
        v.name: (v.type.tensor_type.elem_type, [d.dim_value for d in v.type.tensor_type.shape.dim])
        for v in (*g.input, *g.value_info, *g.output)
        if v.name not in constants
    }
    assert all(1 <= len(shape) <= 6 and 0 not in shape for _, shape in computed.values())
    for node in g.node:
        types, ranks, attributes = FORMS[node.op_type]
        dtype, shape = (constants | computed)[node.input[node.op_type == "Where"]]
        assert dtype in types and len(shape) in (ranks or range(1, 7)), node
        assert {a.name for a in node.attribute} <= set(attributes.split()), node
        assert all(a.i >= 0 and min(a.ints, default=0) >= 0 for a in node.attribute), node
        if node.op_type == "Cast":
            assert (dtype, node.attribute[0].i) in CASTS, node
        if node.op_type.startswith("Reduce"):
            assert len(node.attribute[0].ints) == 1, node
        if count := CONSTANT_OPERANDS.get(node.op_type):
            assert len(node.input) == count and set(node.input[1:]) <= set(constants), node


def run_legalized(legal, feeds):
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim]
        for v in proto_of(legal).graph.input
    }
    return run(
        proto_of(legal), {new: feeds[old].reshape(shapes[new]) for old, new in legal.inputs.items()}
    )


@pytest.mark.parametrize("case", CASES)
def test_results_stay_the_same_in_the_importers_forms(case):
    model = graph(*CASES[case])
    legal = legalize(network_of(model))
    assert_importer_forms(proto_of(legal))
    for seed in range(2):
        feeds = feeds_for(model, seed)
        expected, results = run(model, feeds), run_legalized(legal, feeds)
        actual = {
            old: results[new].reshape(expected[old].shape) for old, new in legal.outputs.items()
        }
        assert_close(actual, expected)


@pytest.mark.parametrize(("token", "fails"), [(-6, True), (-5, False), (4, False), (5, True)])
def test_an_index_outside_its_table_is_reported_and_not_followed(token, fails):
    legal = legalize(network_of(graph("int64[2] tokens", "Gather($w[5,3], tokens)")))
    [check] = legal.index_checks
    assert (check.low, check.high, check.input) == (-5, 4, "tokens")
    # ONNX Runtime would raise an error if the index reached the Gather.
    assert run_legalized(legal, {"tokens": np.array([1, token])})[STATUS].tolist() == [fails]


@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize(("divisor", "status"), [(0, 4), (-1, 0), (3, 0)])
def test_an_integer_divisor_of_zero_is_reported(operator, divisor, status):
    legal = legalize(network_of(graph("int32[2] a, int32[2] b", f"{operator}(a, b)")))
    feeds = {"a": np.int32([7, 7]), "b": np.int32([1, divisor])}
    assert run_legalized(legal, feeds)[STATUS].tolist() == [status]


def test_an_absent_bound_of_clip_stops_an_infinity():
    model = graph("float[3] x", "yhigh = Clip(x, , $f[1;])\nylow = Clip(x, $f[2;])")
    legal, feeds = legalize(network_of(model)), {"x": np.float32([-np.inf, 0, np.inf])}
    results = run_legalized(legal, feeds)
    for name, expected in run(model, feeds).items():
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(results[legal.outputs[name]], expected)


def test_everything_that_glow_cannot_take_is_listed_together():
    lines = """yfirst = Atan(x)
        ysecond = IsInf(x)
        ythird = Add(n, $i[1e10;])
        yfourth = Neg(wide)
        yfine = Relu(yfirst)"""
    with pytest.raises(BlockedError) as raised:
        legalize(network_of(graph("float[2] x, int64[2] n, double[2] wide", lines)))
    assert [blocker.subject for blocker in raised.value.blockers] == [
        "input 'wide'",
        "layer 'yfirst' (Atan)",
        "layer 'ysecond' (IsInf)",
        "layer 'ythird' (Add)",
        "layer 'yfourth' (Neg)",
        "output 'yfourth'",
    ]


def test_a_quantized_model_is_refused_once_with_the_reason():
    lines = """q = QuantizeLinear(x, $f[0.1;])
        y = DequantizeLinear(q, $f[0.1;])"""
    with pytest.raises(BlockedError, match=r"model is quantized.*--backend builtin") as raised:
        legalize(network_of(graph("float[2] x", lines)))
    assert len(raised.value.blockers) == 1


def test_an_average_with_no_agreed_meaning_is_refused():
    window = "kernel_shape=[2], dilations=[2], strides=[2], ceil_mode=1, count_include_pad=1"
    with pytest.raises(BlockedError, match="dilated window"):
        legalize(network_of(graph("float[1,1,6] x", f"AveragePool<{window}>(x)")))


def test_the_exported_file_keeps_names_and_says_what_differs():
    inputs = 'float[2] "a:0", float[2] "a/0", float gain, float[2] idle, int64[1] token'
    model = graph(inputs, 'y = Sum("a:0", "a/0", gain)\nyrow = Gather($w[3,2], token)')
    exported = legalize_for_export(replace(network_of(model), notices=()))
    proto, notices = proto_of(exported), exported.notices
    assert_importer_forms(proto)
    assert [value.name for value in proto.graph.input] == ["a:0", "a/0_1", "gain", "token"]
    assert [value.name for value in proto.graph.output] == ["y", "yrow"]
    for name, notice in zip(("'yrow'", "'a/0'", "'gain'", "'idle'"), notices, strict=True):
        assert name in notice


def test_the_network_is_left_alone_and_gives_the_same_bytes_again():
    network = network_of(graph(*CASES["recurrence"]))
    first, second = (proto_of(legalize(network)).SerializeToString() for _ in range(2))
    assert first == second
