"""The table of operator traits, and what happens to an operator that has no entry in it."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support.graphs import assert_close, noise, parse, run
from typer.testing import CliRunner

import glowbridge
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.lower.rules.layer import RULES, rule
from glowbridge.cli.commands import app
from glowbridge.graph.traits import OperatorInfo, Trait, operator_info, operators_with

SCHEMAS = {schema.name: schema for schema in onnx.defs.get_all_schemas() if not schema.domain}


def test_entries_agree_with_the_standard():
    named = operators_with(~Trait(0))
    assert named <= SCHEMAS.keys()
    assert operators_with(Trait.REDUCTION) == {name for name in SCHEMAS if name[:6] == "Reduce"}
    windowed = {name for name, schema in SCHEMAS.items() if "auto_pad" in schema.attributes}
    assert operators_with(Trait.CONVOLUTION | Trait.POOL) == windowed
    for name in named:
        info, inputs = operator_info(ir.node(name, [])), SCHEMAS[name].inputs
        assert info.weights is None or inputs[info.weights].name.upper() in ("W", "B"), name
        assert info.bias is None or inputs[info.bias].name in ("B", "C"), name
        scales = [index + 1 for index in info.scaled_inputs] + [*filter(None, [info.output_scale])]
        assert all(inputs[index].name.endswith("_scale") for index in scales), name


@pytest.fixture(autouse=True)
def without_det(monkeypatch):
    """Hides any rule for Det during the test, since CONTRIBUTING.md has its reader add one."""
    monkeypatch.setitem(RULES, "Det", None)
    del RULES["Det"]


@pytest.fixture
def det_rule():
    """Adds Det, for 2 x 2 matrices, as a contributor would: with a lowering rule and no more."""
    assert "Det" not in RULES
    assert operator_info(ir.node("Det", [])) == OperatorInfo()

    @rule("Det")
    def _determinant(layer):
        x = layer.input(0)
        a, b, c, d = (load(x.at(-1, j).at(-1, i)) for i in (0, 1) for j in (0, 1))
        return layer.map(a * d - b * c)


def model_with_det(rows="3"):
    return parse(
        f"""g (float[1, {rows}, 32] x) => (float[] y) {{
            features = MatMul(x, w)
            matrices = Reshape(features, shape)
            areas = Det(matrices)
            y = MatMul(areas, v)
        }}""",
        w=noise(32, 128),
        shape=np.array([0, 0, 32, 2, 2]),
        v=noise(32, 16),
    )


def blocked_layers(model, folder):
    onnx.save(model, folder / "model.onnx")
    result = CliRunner().invoke(app, ["inspect", str(folder / "model.onnx"), "--json"])
    return [blocker["subject"] for blocker in json.loads(result.stdout)["blockers"]]


def test_an_operator_without_a_rule_is_a_blocker(tmp_path):
    assert blocked_layers(model_with_det(), tmp_path) == ["layer 'areas' (Det)"]


def test_a_rule_alone_removes_the_blocker(det_rule, tmp_path):
    assert blocked_layers(model_with_det(), tmp_path) == []
    assert blocked_layers(model_with_det(rows="n"), tmp_path) == ["input 'x'"]


def test_a_rule_alone_compiles_and_verifies(det_rule, tmp_path):
    model, feeds = model_with_det(), {"x": noise(1, 3, 32)}
    bundle = glowbridge.compile(model, output=tmp_path, layout="nhwc", verify=True)
    assert_close(bundle.run(feeds), run(model, feeds))


def test_an_opaque_operator_stays_float_between_int8_layers(det_rule, tmp_path):
    model, samples = model_with_det(), {"x": noise(8, 1, 3, 32)}
    feeds = {"x": samples["x"][0]}
    bundle = glowbridge.compile(model, output=tmp_path, quantize="int8", calibration=samples)
    assert [layer.operator for layer in bundle.manifest.float_layers].count("Det") == 1
    expected = run(model, feeds)["y"]
    assert np.abs(bundle.run(feeds)["y"] - expected).max() < 0.05 * np.abs(expected).max()
