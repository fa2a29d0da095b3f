"""Blockers give true reasons, are listed once, and come with the flags that cut them off."""

import shlex

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import glowbridge
from glowbridge.cli.commands import app

WEIGHTS = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
ML = "ai.onnx.ml"


def model_of(body, outputs="float[?,?] y", inputs="float[1,4] x"):
    imports = f'"" : 17, "{ML}" : 1, "vendor" : 1'
    text = f"<ir_version: 8, opset_import: [{imports}]> g ({inputs}) => ({outputs}) {{ {body} }}"
    model = onnx.parser.parse_model(text)
    read = {name for node in model.graph.node for name in node.input}
    for name in sorted(read & {"w", "v"}):
        model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, name))
    return model


def refusal(model):
    with pytest.raises(glowbridge.BlockedError) as caught:
        glowbridge.compile(model)
    return caught.value


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("h = MatMul(x, w) z = vendor.Pick(h) y = Relu(z)", "--output-tensor h"),
        ("h = MatMul(x, w) z = Unique(h) y = Cast<to=1>(z)", "--output-tensor h"),
        ("a = Abs(x) b = vendor.Decode(a) y = MatMul(b, w)", "--input-tensor b"),
        (
            "b = vendor.Decode(x) h = MatMul(b, w) y = vendor.Pick(h)",
            "--input-tensor b --output-tensor h",
        ),
    ],
)
def test_the_flags_that_are_shown_cut_the_blockers_off(tmp_path, body, flags):
    model = model_of(body)
    assert str(refusal(model)).endswith(f"pass: {flags}")
    onnx.save(model, tmp_path / "m.onnx")
    shape = ["--shape", "b=1x4"] if "--input-tensor" in flags else []
    arguments = ["inspect", str(tmp_path / "m.onnx")]
    assert flags in CliRunner().invoke(app, arguments).stdout
    result = CliRunner().invoke(app, [*arguments, *shlex.split(flags), *shape])
    assert "nothing blocks" in result.stdout, result.output


def test_a_back_ends_blocker_is_cut_off_too():
    body = "h = MatMul(x, w) drawn = Multinomial(h) noise = Cast<to=1>(drawn) y = Add(h, noise)"
    assert str(refusal(model_of(body))).endswith("pass: --output-tensor h")


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w) z = vendor.Mix(h) y = MatMul(z, v)",
        "h = vendor.Forest(x) y = Relu(h)",
        "h = MatMul(x, w) s = Constant<value_ints=[3, 3]>() y = Reshape(h, s)",
    ],
)
def test_no_cut_is_offered_where_it_would_not_help(body):
    assert "-tensor" not in str(refusal(model_of(body)))


def test_like_blockers_are_listed_once():
    chain = " ".join(f"t{n + 1} = vendor.Mix(t{n})" for n in range(9))
    error = refusal(model_of(f"t0 = Abs(x) {chain} y = vendor.Other(t9)"))
    assert len(error.blockers) == 10
    assert str(error).count("(vendor.Mix)") == 1
    assert "layers 't1', 't2', 't3' and 6 more (vendor.Mix)" in str(error)
    assert "layer 'y' (vendor.Other)" in str(error)


@pytest.mark.parametrize(
    ("body", "cause", "offers_const"),
    [
        (f"y = {ML}.SVMRegressor<coefficients=[1.0]>(x)", "its rho has 0 numbers", False),
        (f'y = {ML}.OneHotEncoder<cats_strings=["a"]>(x)', "are strings", False),
        ("y = Unique(x)", "depends on the data", False),
        ("y = Reshape(x, size)", "depends on the data", True),
        ("y = ConstantOfShape(size)", "depends on the data", True),
    ],
)
def test_a_reason_and_its_remedy_are_true(body, cause, offers_const):
    [blocker] = refusal(model_of(body, inputs="float[1,4] x, int64[2] size")).blockers
    assert cause in blocker.cause
    assert ("--const" in blocker.remedy) == offers_const


def test_a_classifier_compiles_without_its_zip_map():
    numbers = ", ".join(map(str, WEIGHTS[:3].ravel()))
    body = f"""
        label, scores = {ML}.LinearClassifier<classlabels_ints=[7, 3, 5], post_transform="LOGISTIC",
            coefficients=[{numbers}], intercepts=[0.1, -0.2, 0.3]>(x)
        shares = {ML}.Normalizer<norm="L1">(scores)
        y = {ML}.ZipMap<classlabels_int64s=[7, 3, 5]>(shares)
    """
    model = model_of(body, "int64[4] label, seq(map(int64, float)) y", "float[4,4] x")
    bundle = glowbridge.compile(model)
    x = {"x": WEIGHTS}
    labels, rows = onnxruntime.InferenceSession(model.SerializeToString()).run(None, x)
    found = bundle.run(x)
    np.testing.assert_array_equal(found["label"], labels)
    np.testing.assert_allclose(found["y"], [[r[7], r[3], r[5]] for r in rows], rtol=1e-4)
    assert model.graph.node[-1].op_type == "ZipMap"
