"""Reading TensorFlow Lite models and frozen graphs."""

import sys

import numpy as np
import pytest
from support.graphs import assert_close, noise, run

import glowbridge
from glowbridge import pipeline
from glowbridge.core.errors import GlowbridgeError, ToolError, UsageError
from glowbridge.frontend import load_model
from glowbridge.options import parse_build_options, parse_model_options

KERNEL, IMAGE = noise(1, 1, 3, 2), noise(1, 5, 4, 3)


def load(path, **flags):
    return load_model(path, None, parse_model_options(**flags))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    tf = pytest.importorskip("tensorflow", reason="needs glowbridge[tensorflow]")
    folder = tmp_path_factory.mktemp("tensorflow")
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        image = tf.compat.v1.placeholder(tf.float32, [None, 5, 4, 3], "image")
        squashed = tf.tanh(image, "pre/squashed")
        features = tf.nn.conv2d(squashed, KERNEL, 1, "SAME", name="net/features")
        scores = tf.sigmoid(features, "scores")
        converter = tf.compat.v1.lite.TFLiteConverter.from_session(session, [image], [scores])
        (folder / "lite").write_bytes(converter.convert())
        (folder / "frozen").write_bytes(graph.as_graph_def().SerializeToString())
        tf.io.write_file(str(folder / "written"), tf.strings.as_string(tf.reduce_sum(scores)))
        with tf.control_dependencies([graph.get_operation_by_name("WriteFile")]):
            tf.identity(tf.io.read_file(str(folder / "written")))
        (folder / "writing").write_bytes(graph.as_graph_def().SerializeToString())
    return folder


def assert_computes(source, feeds, expected):
    assert_close(run(source.proto, feeds), expected)
    assert_close(source.run_original(feeds), expected)


@pytest.mark.parametrize("content", [b"\x1c\0\0\0TFL3", b"\n\x20\n\x05image"])
def test_a_missing_extra_is_named(content, tmp_path, monkeypatch):
    (tmp_path / "net").write_bytes(content)
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ToolError, match=r"TensorFlow.*glowbridge\[tensorflow\]"):
        load(tmp_path / "net")


@pytest.mark.slow
@pytest.mark.parametrize(("file", "suffix"), [("lite", ""), ("frozen", ":0")])
def test_conversion_is_right_quiet_and_repeatable(file, suffix, files, capfd):
    first, second = load(files / file), load(files / file)
    scores = 1 / (1 + np.exp(-np.tanh(IMAGE) @ KERNEL[0, 0]))
    assert_computes(first, {f"image{suffix}": IMAGE}, {f"scores{suffix}": scores})
    assert first.proto.SerializeToString() == second.proto.SerializeToString()
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize(("file", "suffix"), [("lite", ""), ("writing", ":0")])
def test_tensorflow_runs_the_cut_model(file, suffix, files):
    [features] = ["net/features"] if suffix else lite_names(files, "net/features")
    source = load(files / file, input_tensor="pre/squashed", output_tensor=features)
    expected = {features + suffix: IMAGE @ KERNEL[0, 0]}
    assert_computes(source, {f"pre/squashed{suffix}": IMAGE}, expected)


def lite_names(files, part):
    """The converter joins and numbers the names of the operations that it fuses."""
    tf = pytest.importorskip("tensorflow")
    tensors = tf.lite.Interpreter(str(files / "lite")).get_tensor_details()
    return [t["name"] for t in tensors if part in t["name"] and list(t["shape"]) == [1, 5, 4, 2]]


@pytest.mark.slow
def test_bad_graphs(files):
    with pytest.raises(GlowbridgeError, match=r"\(ReadFile\).*outside the graph"):
        load(files / "writing")
    assert not (files / "written").exists()
    with pytest.raises(GlowbridgeError, match="closest are 'scores:0'"):
        load(files / "frozen", output_tensor="score")
    (files / "short").write_bytes((files / "lite").read_bytes()[:200])
    with pytest.raises(GlowbridgeError, match="export it again"):
        load(files / "short")


def quantized(tf, kind):
    """Its first tensors are cubes, so no shape tells the order of their axes."""

    def layers(x):
        a = tf.nn.relu(tf.nn.conv2d(x, noise(3, 3, 3, 8), 2, "SAME") + noise(8))
        b = a + tf.nn.depthwise_conv2d(a, noise(3, 3, 8, 1), [1] * 4, "SAME")
        joined = tf.pad(tf.concat([b * tf.sigmoid(a), a], 3), [[0, 0], [1, 1], [0, 2], [0, 0]])
        pooled = tf.nn.avg_pool2d(tf.nn.max_pool2d(joined, 2, 2, "SAME"), 2, 1, "VALID")
        scores = tf.reshape(pooled, [1, -1]) @ (0.02 * noise(256, 5))
        reduce = tf.reduce_sum if kind == "float32" else tf.reduce_mean
        return tf.nn.softmax(scores), reduce(pooled, [1, 2])

    shape = (1, 16, 16, 3)
    function = tf.function(layers, autograph=False).get_concrete_function(tf.TensorSpec(shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if kind != "dynamic":
        converter.representative_dataset = lambda: ([noise(*shape, seed=n)] for n in range(8))
        converter.inference_input_type = converter.inference_output_type = getattr(tf, kind)
    return converter.convert()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "uint8", "float32", "dynamic"])
def test_quantized_models_are_verified_against_tensorflow_lite(kind, tmp_path):
    tf = pytest.importorskip("tensorflow", reason="needs glowbridge[tensorflow]")
    (tmp_path / "net.tflite").write_bytes(quantized(tf, kind))
    flags = parse_model_options(), parse_build_options(name="net", target="host")
    made = pipeline.compile_model(tmp_path / "net.tflite", None, tmp_path / "out", *flags)
    found = made.verification
    assert (found.status, found.notes) == ("passed", ()), found.summary
    assert "TensorFlow" in found.checks[0].reference
    if kind == "dynamic":
        assert found.quantized is None
        assert any("int8 weights and float inputs" in text for text in made.manifest.notices)
    else:
        assert found.quantized.layers >= 12
        assert kind == "float32" or (found.quantized.bit_exact and not made.manifest.float_layers)


def with_signatures(folder, *names):
    """The signature at place N gives `x * 2 ** (N + 1)`, which the later ones reach in a loop."""
    tf = pytest.importorskip("tensorflow", reason="needs glowbridge[tensorflow]")

    def doubling(trips):
        def double(x):
            step = lambda n, y: (n + 1, y * 2)  # noqa: E731
            return {"y": tf.while_loop(lambda n, _: n < trips, step, (0, x))[1] if trips else x}

        traced = tf.function(lambda x: {"y": double(x)["y"] * 2}, autograph=False)
        return traced.get_concrete_function(tf.TensorSpec([3], name="x"))

    signatures = {name: doubling(place) for place, name in enumerate(names)}
    tf.saved_model.save(tf.Module(), str(folder / "saved"), signatures)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved"), [*names])
    (folder / "net.tflite").write_bytes(converter.convert())
    return folder / "net.tflite"


@pytest.mark.slow
def test_the_default_signature_is_taken_wherever_it_lies(tmp_path):
    source, x = load(with_signatures(tmp_path, "encode", "serving_default", "zoom")), noise(3)
    [output] = source.proto.graph.output
    assert_computes(source, {"serving_default_x:0": x}, {output.name: x * 4})
    assert "'encode'" in source.notices[0]


@pytest.mark.slow
def test_a_chosen_signature_is_compiled_and_verified_again(tmp_path):
    path, x = with_signatures(tmp_path, "zoom", "decode"), noise(3)
    with pytest.raises(UsageError, match=r"(?=.*'zoom')(?=.*'decode').*--signature NAME"):
        load(path)
    with pytest.raises(UsageError, match=r"no signature 'zom'. It has .*'zoom'"):
        load(path, signature="zom")
    bundle = glowbridge.compile(path, None, tmp_path / "out", signature="zoom")
    [result] = bundle.run({"zoom_x:0": x}).values()
    np.testing.assert_array_equal(result, x * 2)
    for model in (None, path):
        assert pipeline.verify_existing_bundle(tmp_path / "out", model).status == "passed"


def test_other_models_have_no_signatures(tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"\x08\x0a")
    with pytest.raises(UsageError, match="--signature is for a TensorFlow Lite model"):
        load(tmp_path / "net.onnx", signature="serving_default")
