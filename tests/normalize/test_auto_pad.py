"""Where ONNX's tools disagree on `auto_pad`, normalize follows the file, or else the standard."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.embedded import compiled
from support.graphs import noise, parse, run
from support.small_models import model_of, node

import glowbridge
from glowbridge.graph.onnx_runtime.session import RunError, Session

POOLS = {"MaxPool": np.max, "AveragePool": np.mean, "LpPool": np.linalg.norm}
MODES = ("VALID", "SAME_UPPER", "SAME_LOWER")
X = noise(1, 2, 8)


def by_the_specification(operator, mode, taps, stride, dilation):
    """A pool or convolution of X, one window at a time."""
    length, reach = X.shape[2], (taps - 1) * dilation + 1
    count = (length - reach) // stride + 1 if mode == "VALID" else -(-length // stride)
    padding = 0 if mode == "VALID" else max((count - 1) * stride + reach - length, 0)
    before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
    results = []
    for start in np.arange(count) * stride - before:
        places = start + dilation * np.arange(taps)
        inside = (places >= 0) & (places < length)
        window = X[0][:, places[inside]]
        if operator == "Conv":
            results.append(np.einsum("fct,ct->f", noise(2, 2, taps)[..., inside], window))
        else:
            results.append(POOLS[operator](window, axis=1))
    return np.stack(results, axis=1)[None]


def many_layers(cases):
    """One model with a layer on `x` for each operator, kernel size and set of attributes."""
    nodes, weights = [], {}
    for index, (operator, taps, attributes) in enumerate(cases):
        operands = ["x"]
        if "Conv" in operator:
            weights[f"w{taps}"] = noise(2, 2, taps)
            operands.append(f"w{taps}")
        if operator == "ConvTranspose":
            weights["bias"] = noise(2)
            operands.append("bias")
        nodes.append(node(operator, operands, [f"y{index}"], kernel_shape=[taps], **attributes))
    outputs = {layer.output[0]: None for layer in nodes}
    return model_of(nodes, {"x": [*X.shape]}, outputs, weights, opset=19)


def checked_results(model, folder):
    made = compiled(model, folder, "host")
    assert made.verification.status == "passed", made.verification.summary
    return list(glowbridge.load(folder).run(x=X).values()), made.manifest.notices


def window_cases(operators, windows):
    return [
        (operator, taps, {"auto_pad": mode, "strides": [stride], "dilations": [dilation]} | ceil)
        for operator, mode, (taps, stride, dilation) in itertools.product(operators, MODES, windows)
        for ceil in ([{}] if operator == "Conv" else [{}, {"ceil_mode": 1}])
    ]


QUICK = [(3, 2, 1), (3, 1, 3), (2, 3, 2), (1, 4, 1)]
EVERY = [*itertools.product([1, 2, 3], [1, 2, 3, 4], [1, 2, 3])]


@pytest.mark.parametrize("windows", [QUICK, pytest.param(EVERY, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_pools_and_convolutions_follow_the_specification(tmp_path, windows):
    cases = window_cases([*POOLS, "Conv"], windows)
    results, _ = checked_results(many_layers(cases), tmp_path)
    for result, (operator, taps, given) in zip(results, cases, strict=True):
        steps = *given["strides"], *given["dilations"]
        expected = by_the_specification(operator, given["auto_pad"], taps, *steps)
        np.testing.assert_allclose(result, expected, atol=1e-5, err_msg=f"{operator} {given}")


TRANSPOSED = [
    ("ConvTranspose", taps, {"auto_pad": mode, "strides": [stride], "output_padding": [extra]})
    for mode in MODES[1:]
    for taps, stride, extra in [(1, 2, 0), (1, 4, 0), (2, 4, 0), (1, 3, 1), (3, 2, 1), (3, 2, 0)]
]


def test_a_transposed_convolution_gives_a_stride_of_results_for_each_input(tmp_path):
    model = many_layers(TRANSPOSED)
    results, notices = checked_results(model, tmp_path)
    expected = ReferenceEvaluator(model).run(None, {"x": X})
    for result, wanted, (_, _, given) in zip(results, expected, TRANSPOSED, strict=True):
        assert result.shape[2] == 8 * given["strides"][0]
        np.testing.assert_allclose(result, wanted, atol=1e-5, err_msg=str(given))
    assert "16 by the ONNX specification, 15 in ONNX Runtime" in notices[0]


def test_shapes_that_onnx_runtime_gave_the_file_are_followed(tmp_path):
    cases, expected = [], []
    for case in window_cases(POOLS, QUICK[:3]) + TRANSPOSED:
        try:
            (result,) = Session(many_layers([case])).run({"x": X}).values()
        except RunError:
            continue
        inferred = onnx.shape_inference.infer_shapes(many_layers([case])).graph.output[0]
        is_dilated_same = case[2]["auto_pad"] != "VALID" and case[2].get("dilations", [1]) != [1]
        # With an equal shape, nothing in the file asks for ONNX Runtime's padding.
        if (
            not is_dilated_same
            or inferred.type.tensor_type.shape.dim[2].dim_value > result.shape[2]
        ):
            cases.append(case)
            expected.append(result)
    model = many_layers(cases)
    for output, result in zip(model.graph.output, expected, strict=True):
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(1, result.shape))
    results, notices = checked_results(model, tmp_path)
    for result, wanted, case in zip(results, expected, cases, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5, err_msg=str(case), strict=True)
    assert "4 in ONNX Runtime; the bundle follows the model's own shapes" in notices[0]


def test_shapes_that_inference_gave_the_file_are_followed(tmp_path):
    model = many_layers(window_cases(["MaxPool"], QUICK[:3]) + TRANSPOSED)
    model = onnx.shape_inference.infer_shapes(model)
    results, _ = checked_results(model, tmp_path)
    declared = [output.type.tensor_type.shape.dim[2].dim_value for output in model.graph.output]
    assert [result.shape[2] for result in results] == declared


POOL = 'MaxPool<kernel_shape=[3], strides=[2], auto_pad="VALID", ceil_mode=1>(x)'


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize(
    "body",
    [
        "(float[1,2,{size}] y) {{ p = {pool} y = Neg(p) }}",
        "(float[1,2,?] y) <float[1,2,{size}] p> {{ p = {pool} y = Neg(p) }}",
        "(float[1,2,?] y) {{ p = {pool} y = Mul(p, w) }}",
    ],
    ids=["an output", "the tensor", "a later layer's weights"],
)
def test_the_file_may_show_its_choice_in_several_ways(tmp_path, body, size):
    text = "g (float[1,2,8] x) => " + body.format(size=size, pool=POOL)
    (result,), notices = checked_results(parse(text, w=-np.ones(size, np.float32)), tmp_path)
    peaks = run(parse(f"g (float[1,2,8] x) => (float[] y) {{ y = {POOL} }}"), {"x": X})["y"]
    np.testing.assert_array_equal(result, -peaks[..., :size])
    assert len(notices) == 1 and notices[0].endswith(f"gives {size}.")


def test_each_layer_follows_its_own_declaration(tmp_path):
    text = f"g (float[1,2,8] x) => (float[1,2,3] a, float[1,2,4] b) {{ a = {POOL} b = {POOL} }}"
    results, _ = checked_results(parse(text), tmp_path)
    assert [result.shape[2] for result in results] == [3, 4]


def test_two_axes_and_groups(tmp_path):
    text = """g (float[1,2,8] x) => (float[] y) {
        image = Reshape(x, shape)
        up = ConvTranspose<strides=[3,2], group=2, auto_pad="SAME_UPPER">(image, w, b)
        y = AveragePool<kernel_shape=[2,3], dilations=[4,1], auto_pad="SAME_LOWER">(up)
    }"""
    model = parse(text, opset=19, shape=[1, 2, 2, 4], w=noise(2, 2, 1, 3), b=noise(4))
    (result,), _ = checked_results(model, tmp_path)
    assert result.shape == (1, 4, 6, 8)
