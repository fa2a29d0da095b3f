"""Decomposed non-standard operators give the same results as in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support.graphs import assert_close, noise, normalize_checked, operators, run, run_network

from glowbridge.core.errors import BlockedError
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

WEIGHTS = {
    "filters": noise(4, 4, 1, 3),
    "bias": noise(4),
    "scale": noise(4, seed=1),
    "shift": noise(4, seed=2),
    "matrix": noise(4, 4),
    "packed": noise(4, 12),
    "packed_bias": noise(12),
    "words": noise(9, 4),
    "places": noise(7, 4),
    "segments": noise(2, 4),
    "picks": np.array([3, 0]),
}


def model_of(inputs, body, outputs="float y"):
    imports = '"" : 13, "com.microsoft" : 1, "ai.onnx.ml" : 1'
    text = f"<ir_version: 8, opset_import: [{imports}]> g ({inputs}) => ({outputs}) {{ {body} }}"
    model = onnx.parser.parse_model(text)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    read = {name for node in model.graph.node for name in node.input}
    for name in sorted(read & WEIGHTS.keys()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS[name], name))
    return model


IMAGE, ROWS, TOKENS = "float[1,4,3,5] x", "float[3,4] x", "float[2,3,4] x, float[2,3,4] z"


@pytest.mark.parametrize(
    ("inputs", "layer"),
    [
        (IMAGE, 'FusedConv<activation="Relu", strides=[1,2]>(x, filters, bias)'),
        (IMAGE, 'FusedConv<activation="Clip", activation_params=[-0.2,0.5]>(x, filters)'),
        (IMAGE, 'FusedConv<activation="HardSigmoid", activation_params=[0.4,0.3]>(x, filters)'),
        (IMAGE, 'FusedConv<activation="Tanh", pads=[0,1,0,1]>(x, filters, bias, x)'),
        (
            ROWS,
            'FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, matrix, bias)',
        ),
        (TOKENS, "FusedMatMul<alpha=0.5, transB=1>(x, z)"),
        (TOKENS, "FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, z)"),
        (TOKENS, "Gelu(x)"),
        (TOKENS, "BiasGelu(x, bias)"),
        (TOKENS, "FastGelu(x, bias)"),
        (TOKENS, "QuickGelu(x)"),
        (TOKENS, "SkipLayerNormalization<epsilon=0.1>(x, z, scale, shift, bias)"),
        (TOKENS, "SkipSimplifiedLayerNormalization(x, z, scale, bias)"),
        (TOKENS, "Attention<num_heads=2>(x, packed, packed_bias)"),
    ],
)
def test_fused_operators(inputs, layer):
    normalize_checked(model_of(inputs, f"y = com.microsoft.{layer}"))


@pytest.mark.parametrize(
    "layer",
    [
        "LayerNormalization<axis=-1, epsilon=0.1>(x, scale, shift)",
        "SimplifiedLayerNormalization<axis=1, epsilon=0.1>(x, scale)",
        "ai.onnx.ml.Scaler<offset=[1.0,2.0,3.0,4.0], scale=[0.5,1.0,2.0,3.0]>(x)",
        *(f'ai.onnx.ml.Normalizer<norm="{norm}">(x)' for norm in ("L1", "L2", "MAX")),
        "ai.onnx.ml.ArrayFeatureExtractor(x, picks)",
        "ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0,3.0,4.0], intercepts=[0.5]>(x)",
    ],
)
def test_other_operators(layer):
    normalize_checked(model_of(ROWS, f"y = {layer}"))


@pytest.mark.parametrize("missing", [np.nan, -1.0])
def test_missing_values_are_imputed(missing):
    attributes = f"imputed_value_floats=[1.0,2.0,3.0,4.0], replaced_value_float={missing}"
    model = model_of("float[1,4] x", f"y = ai.onnx.ml.Imputer<{attributes}>(x)")
    feeds = {"x": np.float32([[0, missing, 7, missing]])}
    assert_close(run_network(normalize(model, ModelOptions()), feeds), run(model, feeds))


@pytest.mark.parametrize("masking", ["lengths", "mask"])
def test_an_encoder_attends_to_the_unmasked_tokens(masking):
    body = f"""
        e, lengths = com.microsoft.EmbedLayerNormalization(
            ids, kinds, words, places, segments, scale, shift, mask)
        y = com.microsoft.Attention<num_heads=2>(e, packed, packed_bias, {masking})
    """
    model = model_of("int32[2,3] ids, int32[2,3] kinds, int32[2,3] mask", body)
    feeds = {
        "ids": np.int32([[8, 0, 3], [1, 5, 2]]),
        "kinds": np.int32([[0, 1, 1], [0, 0, 1]]),
        "mask": np.int32([[1, 0, 1], [1, 0, 0]]),
    }
    assert_close(run_network(normalize(model, ModelOptions()), feeds), run(model, feeds))


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ("Attention<num_heads=2, unidirectional=1>(x, packed)", "with unidirectional"),
        ("Attention(x, packed)", "for 0 heads"),
        ("FusedMatMul(x)", "lacks its operand number 1"),
        ('FusedMatMul<alpha="half", transB=1>(x, z)', "alpha is of the wrong type"),
    ],
)
def test_other_forms_are_refused(layer, cause):
    with pytest.raises(BlockedError, match=cause):
        normalize(model_of(TOKENS, f"y = com.microsoft.{layer}"), ModelOptions())


@pytest.mark.parametrize("reader", ["Shape", "Size"])
def test_nonzero_elements_can_be_counted(reader):
    body = f"positive = Relu(x) found = NonZero(positive) y = {reader}(found)"
    assert "NonZero" not in operators(normalize_checked(model_of(ROWS, body, "int64 y")))
