"""Flattening inlines functions, infers shapes, folds constants and names the refused layers."""

import numpy as np
import onnx
import pytest
from support.graphs import noise, normalize_checked, operators, parse

from glowbridge.core.errors import BlockedError, ModelError
from glowbridge.graph.serialization import to_onnx
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions


def blockers(model):
    with pytest.raises(BlockedError) as caught:
        normalize(model, ModelOptions())
    return [str(blocker) for blocker in caught.value.blockers]


def test_shape_arithmetic_folds_and_stale_annotations_are_ignored():
    model = parse(
        """g (float[n, 3, 4] x) => (float[7, 7] y) <float[9] flat> {
            shape = Shape<end = 1>(x)
            target = Concat<axis = 0>(shape, rest)
            flat = Reshape(x, target)
            y = Relu(flat)
        }""",
        rest=[-1],
    )
    network = normalize(model, ModelOptions(dims={"n": 2}))
    assert [(node.name, node.op_type) for node in network.model.graph] == [
        ("flat", "Reshape"),
        ("y", "Relu"),
    ]
    assert network.model.graph.outputs[0].shape == (2, 12)


@pytest.mark.parametrize(("rate", "expected"), [(8, ["Neg", "Abs"]), (16, ["Neg", "Exp"])])
def test_a_constant_branch_is_spliced_in(rate, expected):
    model = parse(
        """g (float[3] x, int64 rate) => (float[3] y) {
            outer = Neg(x)
            low = Equal(rate, eight)
            y = If(low) <
                then_branch = a () => (float[3] t) { t = Abs(outer) },
                else_branch = b () => (float[3] e) { e = Exp(outer) }
            >
        }""",
        eight=8,
    )
    assert operators(normalize_checked(model, constants={"rate": rate})) == expected
    assert operators(normalize_checked(model))[-1] == "If"


def test_local_functions_are_inlined_with_their_arguments():
    model = parse("""g (float[5] x) => (float[5] y) {
            a = local.Twice<slope = 0.5>(x)
            y = local.Twice(a)
        }
        <domain: "local", opset_import: ["" : 17]>
        Twice <slope: float = 0.25> (v) => (w) {
            u = LeakyRelu<alpha: float = @slope>(v)
            w = Add(u, u)
        }""")
    network = normalize_checked(model)
    assert operators(network) == ["LeakyRelu", "Add"] * 2
    assert len({node.name for node in network.model.graph}) == 4


@pytest.mark.parametrize(
    ("count", "last", "message"),
    [(40, "Neg", "200,000 layers"), (3, "local.F0", "calls itself"), (70, "Neg", "nest deeper")],
)
def test_functions_that_explode_are_refused(count, last, message):
    callees = [*(f"local.F{index + 1}" for index in range(count - 1)), last]
    functions = "".join(
        f"""<domain: "local", opset_import: ["" : 17, "local" : 1]>
        F{index} (v) => (w) {{ u = {callee}(v) w = {callee}(u) }}"""
        for index, callee in enumerate(callees)
    )
    model = parse("g (float[5] x) => (float[5] y) { y = local.F0(x) }" + functions)
    with pytest.raises(ModelError, match=message):
        normalize(model, ModelOptions())


@pytest.mark.parametrize(
    ("call", "opset"),
    [
        ("Mish(x)", 18),
        ("Softsign(x)", 9),
        ("MeanVarianceNormalization<axes = [1]>(x)", 13),
        ("RMSNormalization(x, scale)", 23),
        ("Attention<is_causal = 1>(x, x, x)", 23),
    ],
)
def test_standard_functions_are_expanded_at_opset_21(call, opset):
    text = f"g (float[1, 2, 3, 4] x) => (float[] y) {{ y = {call} }}"
    network = normalize_checked(parse(text, opset, scale=noise(4)))
    assert not call.startswith(tuple(operators(network)))
    assert network.model.opset_imports == {"": 21}


def test_sequences_of_known_length_disappear():
    text = """g (float[5, 2] x) => (float[] y, float[] z) {
        parts = SplitToSequence(x, two)
        y = SequenceAt(parts, last)
        pair = SequenceConstruct(y, y)
        z = ConcatFromSequence<axis = 1, new_axis = 1>(pair)
    }"""
    network = normalize_checked(parse(text, two=2, last=-1))
    assert operators(network) == ["Split", "Unsqueeze", "Concat"]


def test_identity_stays_only_where_an_output_needs_a_node():
    text = """g (float[3] x) => (float[] y, float[] again, float[] copy, float[] k) {
        a = Identity(x)
        b, mask = Dropout(a)
        unused = vendor.Mystery(b)
        y = Neg(b)
        again = Identity(y)
        copy = Identity(x)
        k = Neg(w)
    }"""
    model = parse(text, w=noise(3))
    network = normalize(model, ModelOptions())
    assert operators(network) == ["Neg", "Identity", "Identity", "Identity"]
    assert [value.name for value in network.model.graph.outputs] == ["y", "again", "copy", "k"]
    onnx.checker.check_model(to_onnx(network), full_check=True)
    assert to_onnx(network) == to_onnx(normalize(model, ModelOptions()))


def test_random_and_huge_results_are_not_folded():
    text = """g () => (int32[] a, int32[] b, float[] c) {
        odds = Constant<value = float[1, 2] {0, 1}>()
        a = Multinomial(odds)
        b = Multinomial(odds)
        c = ConstantOfShape(size)
    }"""
    network = normalize(parse(text, size=[1 << 26]), ModelOptions())
    assert operators(network) == ["Multinomial", "Multinomial", "ConstantOfShape"]
    assert "limit of 2 GiB" in blockers(parse(text, size=[1 << 40]))[0]


def test_all_blockers_come_together_without_their_consequences():
    found = blockers(
        parse("""g (float[1, length] x) => (float[] y, float[] z) {
            warped = vendor.Warp(x)
            a = Relu(warped)
            pooled = vendor.Pool(a)
            where = Unique(pooled)
            y = Cast<to = 1>(where)
            shape = Shape(x)
            known = NonZero(shape)
            z = Add(known, missing)
        }""")
    )
    subjects = [
        "input 'x'",
        "layer 'warped'",
        "layer 'pooled'",
        "layer 'where'",
        "tensor 'missing'",
    ]
    assert len(found) == len(subjects)
    assert all(map(str.startswith, found, subjects))


@pytest.mark.parametrize(
    ("call", "weights", "message"),
    [
        ("Reshape(x, w)", [5, 5], "don't fill the shape 5x5"),
        ("Conv(x, w)", noise(2, 4, 1), "for 4 channels"),
        ("Conv(x, w)", noise(2, 3, 9), "its output would be"),
        ("Conv(x)", 0, "lacks its operand W"),
        ("Concat(x, x)", 0, "lacks its attribute axis"),
        ("Softmax<axis = 1.5>(x)", 0, "not of type INT"),
        ("Gather(w, w)", np.array([7]), "fails on its constant operands"),
    ],
)
def test_malformed_layers_are_named(call, weights, message):
    [found] = blockers(parse(f"g (float[1, 3, 4] x) => (float[] y) {{ y = {call} }}", w=weights))
    assert found.startswith("layer 'y'")
    assert message in found


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        ("ai.onnx.ml.TreeEnsembleRegressor", "doesn't import its domain 'ai.onnx.ml'"),
        ("vendor.Mystery", "not a standard ONNX operator"),
    ],
)
def test_a_missing_domain_import_is_told_from_an_unknown_operator(operator, message):
    [found] = blockers(parse(f"g (float[1, 3] x) => (float[] y) {{ y = {operator}(x) }}"))
    assert message in found
