"""TensorFlow Lite's operators, each against the interpreter on the untouched file.

Together the models hold every built-in operator that TensorFlow Lite Micro has.
"""

import numpy as np
import onnx
import pytest
from support.graphs import assert_close, noise, run_network

import glowbridge
from glowbridge import pipeline
from glowbridge.core.errors import BlockedError, ModelError
from glowbridge.normalize import normalize
from glowbridge.options import parse_build_options, parse_model_options

tf = pytest.importorskip("tensorflow", reason="needs glowbridge[tensorflow]")

from flatbuffers import flexbuffers  # noqa: E402
from support.tflite import LiteFile, interpret, quantization, schema  # noqa: E402

from glowbridge.frontend.tensorflow.tflite import LiteModel  # noqa: E402

pytestmark = pytest.mark.slow
IMAGE = (1, 4, 6, 4)
ACTIVATIONS = schema.ActivationFunctionType


def network_of(path, **flags):
    """Converts in this process, since a worker would have to import TensorFlow again."""
    options = parse_model_options(**flags)
    proto = LiteModel(path, options).convert(17)
    return normalize(onnx.load_model_from_string(proto.SerializeToString()), options)


def assert_steps_match(path, calls):
    network, state = network_of(path), {}
    for feeds, expected in zip(calls, interpret(path, calls), strict=True):
        actual = run_network(network, feeds | state)
        assert_close(actual, expected)
        state = {pair.input: actual[pair.output] for pair in network.states}
    return network


def assert_verifies(path):
    flags = parse_model_options(), parse_build_options(name="net", target="host")
    made = pipeline.compile_model(path, None, path.with_name("out"), *flags)
    assert (made.verification.status, made.verification.notes) == ("passed", ()), (
        made.verification.summary
    )
    return made


def convert(layers, shapes, path, **settings):
    specs = [tf.TensorSpec(shape, name=name) for name, shape in shapes.items()]
    function = tf.function(layers, autograph=False).get_concrete_function(*specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    for name, value in settings.items():
        setattr(converter, name, value)
    path.write_bytes(converter.convert())
    return path


def calibrated(*shapes):
    def samples():
        for n in range(8):
            yield [noise(*shape, seed=n + 9 * place) for place, shape in enumerate(shapes)]

    return {"optimizations": [tf.lite.Optimize.DEFAULT], "representative_dataset": samples}


def every_operator(x, y):
    nn, raw = tf.nn, tf.raw_ops
    rows, size = tf.reshape(x, [2, 12, 4]), tf.abs(x) + 0.5
    index = tf.argmax(y[0, 0, :2], 1, tf.int32)

    def conv(seed, **how):
        return nn.conv2d(x, noise(3, 3, 4, 2, seed=seed) / 4, **how) + noise(2, seed=seed)

    def unit(v):
        return tf.maximum(tf.minimum(v, 1.0), -1.0)

    return {
        "abs": tf.abs(x),
        "add": x + y,
        "add_n": tf.add_n([x, y, size]),
        "add_unit": unit(x + y[..., :1]),
        "arg_max": tf.argmax(x, 3),
        "arg_min": tf.argmin(x, 1, tf.int32),
        "average_pool": nn.avg_pool2d(x, 3, 2, "SAME"),
        "batch_matmul": x[0] @ tf.transpose(y[0], [0, 2, 1]),
        "batch_matmul_adjoint": tf.matmul(x, y, adjoint_a=True),
        "batch_to_space": tf.batch_to_space(tf.reshape(x, [4, 2, 3, 4]), [2, 2], [[0, 1], [1, 0]]),
        "batch_to_space_1d": tf.batch_to_space(rows, [2], [[1, 2]]),
        "broadcast_to": tf.broadcast_to(x, [2, 1, 1, 4, 6, 4]),
        "cast": tf.cast(x * 3, tf.int32),
        "cast_bool": tf.cast(x > y, tf.float32),
        "ceil": tf.math.ceil(x),
        "concat": tf.concat([x, y], -2),
        "conv": nn.relu6(conv(1, strides=2, padding="SAME")),
        "conv_unit": unit(conv(2, strides=1, padding="VALID")),
        "conv_dilated": conv(3, strides=1, padding="SAME", dilations=2),
        "conv_grouped": nn.conv2d(x, noise(2, 2, 2, 6), 1, "SAME"),
        "cos": tf.cos(x),
        "cumsum": tf.cumsum(x, 2, exclusive=True, reverse=True),
        "depthwise": nn.depthwise_conv2d(x, noise(3, 2, 4, 2), [1, 2, 2, 1], "SAME") + noise(8),
        "depth_to_space": nn.depth_to_space(tf.concat([x, y], 3), 2),
        "div": y / size,
        "elu": nn.elu(x),
        "embedding": tf.gather(noise(4, 5), index),
        "equal": tf.equal(x, tf.maximum(x, y)),
        "not_equal": tf.not_equal(x, tf.maximum(x, y)),
        "exp": tf.exp(x),
        "fill": tf.fill([2, 3], x[0, 0, 0, 0]),
        "floor": tf.floor(x),
        "floor_div": y // size,
        "floor_mod": y % -size,
        "floor_div_int": (index - 5) // 3,
        "floor_mod_int": (index - 5) % 3,
        "div_int": raw.Div(x=index - 5, y=3),
        "dense": nn.relu(tf.reshape(x, [4, 24]) @ noise(24, 3) + noise(3)),
        "dense_rank_3": tf.tensordot(rows, noise(4, 5), 1) + noise(5),
        "dense_matmul": rows @ noise(4, 7) + noise(7),
        "gather": tf.gather(x, index, axis=2),
        "gather_batch": tf.gather(rows, index[:, None], axis=1, batch_dims=1),
        "gather_nd": tf.gather_nd(x[0], index[None]),
        "gelu": nn.gelu(y),
        "gelu_tanh": nn.gelu(x, approximate=True),
        "greater": x > y,
        "greater_equal": x >= y,
        "less": x < y,
        "less_equal": x <= y,
        "hard_swish": x * nn.relu6(x + 3) * (1 / 6),
        "l2_normalize": nn.l2_normalize(x, -1),
        "leaky_relu": nn.leaky_relu(x, 0.3),
        "log": tf.math.log(size),
        "and": (x > y) & (x > 0),
        "or": (x > y) | (x > 0),
        "not": raw.LogicalNot(x=(x > y) & (x > 0)),
        "logistic": tf.sigmoid(x),
        "log_softmax": nn.log_softmax(x),
        "maximum": tf.maximum(x, y),
        "minimum": tf.minimum(x, y),
        "max_pool": nn.max_pool2d(x, 3, 2, "SAME"),
        "mean": tf.reduce_mean(x, [1, 2]),
        "mean_last": tf.reduce_mean(x, -1, keepdims=True),
        "mean_all": tf.reduce_mean(x),
        "reflect": tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 0]], "REFLECT"),
        "symmetric": tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 0]], "SYMMETRIC"),
        "mul": x * y,
        "neg": -x,
        "pack": tf.stack([x, y], -1),
        "pad": tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 1]]),
        "pad_v2": tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 1]], constant_values=0.5),
        "prelu": nn.relu(x) + noise(4) * nn.relu(-x),
        "reduce_all": tf.reduce_all(x > y, 3),
        "reduce_any": tf.reduce_any(x > y, 3),
        "reduce_max": tf.reduce_max(x, 1),
        "reduce_min": tf.reduce_min(x, [1, 3]),
        "relu": nn.relu(x),
        "relu6": nn.relu6(x),
        "relu_n1_to_1": unit(x),
        "relu_0_to_1": tf.maximum(tf.minimum(x, 1.0), 0.0),
        **{
            f"{name}_{corners:d}{half:d}": resize(
                images=x, size=[7, 4], align_corners=corners, half_pixel_centers=half
            )
            for name, resize in {
                "bilinear": raw.ResizeBilinear,
                "nearest": raw.ResizeNearestNeighbor,
            }.items()
            for corners, half in [(False, False), (True, False), (False, True)]
        },
        "reverse": tf.reverse(x, [2]),
        "round": tf.round(x),
        "rsqrt": tf.math.rsqrt(size),
        "select": tf.where(x > y, x, y[..., :1]),
        "sin": tf.sin(x),
        "slice": tf.slice(x, [0, 1, 2, 0], [1, -1, 3, 2]),
        "slice_at": tf.slice(x[0, 0], tf.stack([index[0], 0]), [2, 4]),
        "softmax": nn.softmax(x),
        "space_to_batch": tf.space_to_batch(x, [2, 2], [[1, 1], [0, 2]]),
        "space_to_batch_1d": tf.space_to_batch(rows, [3], [[1, 2]]),
        "space_to_depth": nn.space_to_depth(x, 2),
        "split": tf.split(x, 2, 2)[1],
        "split_v": tf.split(x, [1, -1, 2], 2)[1],
        "sqrt": tf.sqrt(size),
        "square": tf.square(x),
        "squared_difference": tf.math.squared_difference(x, y),
        "strided_slice": x[0, ::-1, 1:5:2, None, -1],
        "sub": x - y,
        "sum": tf.reduce_sum(x, 2),
        "tanh": tf.tanh(x),
        "transpose": tf.transpose(x, [0, 3, 1, 2]),
        "transpose_conv": nn.relu(
            nn.conv2d_transpose(x, noise(3, 3, 2, 4), [1, 8, 12, 2], 2) + noise(2)
        ),
        "transpose_conv_odd": nn.conv2d_transpose(x, noise(4, 4, 2, 4), [1, 7, 11, 2], 2),
        "transpose_conv_valid": nn.conv2d_transpose(
            x, noise(2, 3, 2, 4), [1, 9, 13, 2], 2, "VALID"
        ),
        "unpack": tf.unstack(x, axis=1)[2],
    }


def test_the_converters_operators_in_float(tmp_path):
    path = convert(every_operator, {"x": IMAGE, "y": IMAGE}, tmp_path / "net.tflite")
    assert_steps_match(path, [{"x": 3 * noise(*IMAGE), "y": noise(*IMAGE, seed=1)}])


def test_the_converters_operators_in_int8(tmp_path):
    shapes = {"x": IMAGE, "y": IMAGE}
    path = convert(every_operator, shapes, tmp_path / "net.tflite", **calibrated(IMAGE, IMAGE))
    made = assert_verifies(path)
    assert made.verification.quantized.layers > 100
    assert any("DIV, RESIZE_BILINEAR are approximate" in text for text in made.manifest.notices)


def test_operators_and_options_that_the_converter_seldom_writes(tmp_path):
    file = LiteFile()
    add, integers = file.add, lambda *items: np.array(items, np.int32)
    x, rows = file.input("x", IMAGE), file.input("rows", [3], "int32")
    flag = file.input("flag", [1], "int32")
    for shape, keep in [([24, 5], False), ([1, 4, 6, 5], True)]:
        add(
            "FULLY_CONNECTED", [x, noise(5, 4), noise(5)], shape, "FullyConnected", keepNumDims=keep
        )
    add("FULLY_CONNECTED", [x, noise(5, 96), noise(5)], [1, 5], "FullyConnected")
    add("FULLY_CONNECTED", [x, noise(5, 96), -1], [1, 5], "FullyConnected")
    for beta in (0.25, 3.0):
        add("SOFTMAX", [x], IMAGE, "Softmax", beta=beta)
    window = {"strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 2}
    for function in (ACTIVATIONS.NONE, ACTIVATIONS.RELU_N1_TO_1, ACTIVATIONS.RELU6):
        fused = {"fusedActivationFunction": function}
        for kind in ("Add", "Sub", "Mul", "Div"):
            add(kind.upper(), [x, noise(4)], IMAGE, kind, **fused)
        for kind in ("L2_POOL_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"):
            add(kind, [x], [1, 2, 3, 4], "Pool2D", **window, **fused)
        add("FULLY_CONNECTED", [x, noise(5, 4), noise(5)], [24, 5], "FullyConnected", **fused)
        steps = {"strideH": 1, "strideW": 1}
        add("CONV_2D", [x, noise(2, 3, 3, 4), noise(2)], [1, 4, 6, 2], "Conv2D", **steps, **fused)
    add("RELU_0_TO_1", [x], IMAGE)
    add("PRELU", [x, noise(6, 4)], IMAGE)
    add("L2_NORMALIZATION", [add("ZEROS_LIKE", [x], IMAGE)], IMAGE, "L2Norm")
    add("SQUEEZE", [x], IMAGE[1:], "Squeeze", squeezeDims=[0])
    add("EXPAND_DIMS", [x, integers(-1)], [*IMAGE, 1])
    add("EMBEDDING_LOOKUP", [rows, noise(7, 2, 3)], [3, 2, 3])
    table = file.constant((noise(7, 4) * 50).astype(np.int8), quantization=quantization([0.1]))
    add("EMBEDDING_LOOKUP", [rows, table], [3, 4])
    shape = add("SHAPE", [x], [4], "Shape", dtype="int32", outType=schema.TensorType.INT32)
    add("BROADCAST_ARGS", [shape, integers(2, 3, 1, 6, 1)], [5], dtype="int32")
    add("DYNAMIC_UPDATE_SLICE", [noise(4, 5, 3), noise(2, 5, 1), rows], [4, 5, 3])
    add("FLOOR_MOD", [flag, integers(3, -3)], [2], dtype="int32")
    calls = [
        {"x": 5 * noise(*IMAGE), "rows": integers(*where), "flag": integers(number)}
        for where, number in [((1, 0, 1), 7), ((6, 2, 0), -7)]
    ]
    assert_steps_match(file.save(tmp_path / "net.tflite"), calls)
    assert_verifies(tmp_path / "net.tflite")


def test_int8_operators_that_the_converter_seldom_writes(tmp_path):
    file, levels = LiteFile(), (noise(7, 4) * 50).astype(np.int8)
    x = file.input("x", [2, 3, 4], "int8", quantization=quantization([0.03]))
    rows = file.input("rows", [3], "int32")
    weights = file.constant(levels, quantization=quantization([0.01]))
    slopes = file.constant(levels[0], quantization=quantization([0.01]))
    bias = file.constant(levels[:, 0].astype(np.int32) * 20, quantization=quantization([0.0003]))

    def add(scale, *arguments, **options):
        result = file.graph.tensors[file.add(*arguments, dtype="int8", **options)]
        result.quantization = quantization([scale])
        return result.quantization

    add(1 / 256, "SOFTMAX", [x], [2, 3, 4], "Softmax", beta=0.5).zeroPoint = [-128]
    fused = {"fusedActivationFunction": ACTIVATIONS.RELU_N1_TO_1}
    add(0.02, "FULLY_CONNECTED", [x, weights, bias], [6, 7], "FullyConnected", **fused)
    add(0.03, "PRELU", [x, slopes], [2, 3, 4])
    add(0.01, "EMBEDDING_LOOKUP", [rows, weights], [3, 4])
    assert_verifies(file.save(tmp_path / "net.tflite"))


def test_branches_and_counted_loops(tmp_path):
    def layers(x):
        chosen = tf.cond(x[0] > 0, lambda: tf.nn.gelu(x), lambda: x * x)
        return tf.while_loop(lambda n, _: n < 7, lambda n, y: (n + 2, tf.sin(y)), (0, chosen))[1]

    path = convert(layers, {"x": [3]}, tmp_path / "net.tflite")
    assert_steps_match(path, [{"x": sign * noise(3)} for sign in (1, -1)])


@pytest.mark.parametrize("stateful", [False, True])
def test_keras_recurrent_layers_of_fixed_length(stateful, tmp_path):
    layers = tf.keras.layers
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential(
        [
            tf.keras.Input((5, 3), batch_size=1),
            layers.Bidirectional(layers.LSTM(4, return_sequences=True)),
            layers.GRU(3, return_sequences=True, dropout=0.1),
            layers.LSTM(2, stateful=stateful),
        ]
    )
    path = tmp_path / "net.tflite"
    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    name = tf.lite.Interpreter(str(path)).get_input_details()[0]["name"]
    network = assert_steps_match(path, [{name: noise(1, 5, 3, seed=n)} for n in range(3)])
    assert len(network.states) == (2 if stateful else 0)


def add_lstm(file, x, absent=(), width=4, dtype="float32", **options):
    """Its 24 operands are in the format's order. It has 4 cells, and a batch of 2."""
    shapes = [*[(4, 3)] * 4, *[(4, width)] * 4, *[(4,)] * 7, (width, 4), (width,)]
    weights = [-1 if n in absent else noise(*s, seed=n) for n, s in enumerate(shapes, 1)]
    state = [file.tensor("state", [2, size], isVariable=True) for size in (width, 4)]
    options["fusedActivationFunction"] = ACTIVATIONS.TANH
    operands, kind = [x, *weights, *state, *[-1] * 4], "UNIDIRECTIONAL_SEQUENCE_LSTM"
    return file.add(kind, operands, [2, 2, width], "UnidirectionalSequenceLSTM", **options)


def test_operators_with_variable_tensors_carry_them_as_state(tmp_path):
    file = LiteFile()
    x, frame = file.input("x", [2, 2, 3]), file.input("frame", [2, 3])
    add_lstm(file, x, absent=(9, 10, 11, 16, 17), cellClip=0.3)
    add_lstm(file, x, absent=(1, 5, 9, 12, 16, 17), timeMajor=True)
    add_lstm(file, x, width=2, projClip=0.4)
    memory = file.tensor("memory", [2, 6 * 3], isVariable=True)
    operands = [frame, noise(6, 3), noise(6, 3, seed=1), noise(3), memory]
    file.add("SVDF", operands, [2, 3], "SVDF", rank=2, fusedActivationFunction=ACTIVATIONS.RELU)
    calls = [{"x": noise(2, 2, 3, seed=n), "frame": noise(2, 3, seed=n)} for n in range(5)]
    path = file.save(tmp_path / "net.tflite")
    assert len(assert_steps_match(path, calls).states) == 7
    assert_verifies(path)


def test_an_lstm_with_dynamic_range_quantization(tmp_path):
    """The interpreter also rounds the layer's inputs to 8 bits, so it is only close."""
    file = LiteFile()
    add_lstm(file, file.input("x", [2, 2, 3]), absent=(9, 10, 11, 16, 17))
    [lstm] = file.graph.operators
    for place in range(1, 9):
        levels = (40 * noise(4, 3 if place < 5 else 4, seed=place)).astype(np.int8)
        lstm.inputs[place] = file.constant(levels, quantization=quantization([0.01]))
    path, feeds = file.save(tmp_path / "net.tflite"), {"x": noise(2, 2, 3)}
    assert_verifies(path)
    [(name, expected)] = next(interpret(path, [feeds])).items()
    actual = glowbridge.load(tmp_path / "out").step(feeds)[name]
    np.testing.assert_allclose(actual, expected, atol=0.005)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_resource_variables_are_state(is_quantized, tmp_path):
    module = tf.Module()
    module.past, module.gain = tf.Variable(noise(1, 3, 2)), tf.Variable(noise(8, 3))

    def stream(x):
        window = tf.concat([module.past, x], 1)
        module.past.assign(window[:, 1:])
        return tf.reshape(window, [1, 8]) @ module.gain

    function = tf.function(stream, autograph=False).get_concrete_function(
        tf.TensorSpec([1, 1, 2], name="x")
    )
    tf.saved_model.save(module, str(tmp_path / "saved"), function)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved"))
    if is_quantized:
        vars(converter).update(calibrated((1, 1, 2)), _experimental_variable_quantization=True)
    path = tmp_path / "net.tflite"
    path.write_bytes(converter.convert())
    calls = [{"serving_default_x:0": noise(1, 1, 2, seed=n)} for n in range(5)]
    bundle = glowbridge.compile(path, None, tmp_path / "out")
    for feeds, expected in zip(calls, interpret(path, calls), strict=True):
        [(name, array)] = expected.items()
        limit = 0.03 if is_quantized else 1e-5
        np.testing.assert_allclose(bundle.step(feeds)[name], array, atol=limit)


def test_16x8_quantization(tmp_path):
    """The converter makes the two convolutions share their bias, with the scale of only one."""

    def layers(x):
        a = tf.nn.relu(tf.nn.conv2d(x, noise(3, 3, 4, 8), 1, "SAME") + noise(8))
        b = tf.tanh(tf.nn.depthwise_conv2d(a, noise(3, 3, 8, 1), [1] * 4, "SAME") + noise(8))
        pooled = tf.reduce_mean(tf.image.resize(a * tf.sigmoid(b) + b, [7, 4]), [1, 2])
        return tf.nn.softmax(pooled @ noise(8, 5) + noise(5))

    mode = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
    settings = calibrated(IMAGE) | {"target_spec": tf.lite.TargetSpec([mode])}
    settings |= {"inference_input_type": tf.int16, "inference_output_type": tf.int16}
    path = convert(layers, {"x": IMAGE}, tmp_path / "net.tflite", **settings)
    assert_verifies(path)
    assert not glowbridge.load(tmp_path / "out").manifest.float_layers
    feeds = {"x": (noise(*IMAGE) * 10_000).astype(np.int16)}
    [expected] = next(interpret(path, [feeds])).values()
    [actual] = glowbridge.load(tmp_path / "out").run(feeds).values()
    np.testing.assert_allclose(actual, expected, atol=2**15 / 1000)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16])
def test_sparse_weights(dtype, tmp_path):
    def layers(x):
        kernel, matrix = (np.where(w > 0.6, w, 0) for w in (noise(1, 1, 4, 16), noise(384, 8)))
        return tf.reshape(tf.nn.conv2d(x, kernel, 1, "SAME"), [1, -1]) @ matrix

    is_half = dtype == tf.float16
    modes = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY, *[tf.lite.Optimize.DEFAULT] * is_half]
    settings = {"optimizations": modes, "target_spec": tf.lite.TargetSpec(None, [dtype] * is_half)}
    path = convert(layers, {"x": IMAGE}, tmp_path / "net.tflite", **settings)
    tensors = tf.lite.Interpreter(str(path)).get_tensor_details()
    assert any(tensor["sparsity_parameters"] for tensor in tensors)
    assert_steps_match(path, [{"x": noise(*IMAGE)}])


def test_weights_of_four_bits(tmp_path):
    file = LiteFile()
    packed = np.random.default_rng(0).integers(-128, 128, 8, np.int8)
    table = file.constant(packed, quantization=quantization([0.5]))
    file.graph.tensors[table].type, file.graph.tensors[table].shape = schema.TensorType.INT4, [4, 4]
    file.add("EMBEDDING_LOOKUP", [file.input("rows", [3], "int32"), table], [3, 4])
    assert_steps_match(file.save(tmp_path / "net.tflite"), [{"rows": np.array([3, 0, 1], "i4")}])


def test_a_variable_that_changes_inside_a_loop_is_refused(tmp_path):
    module = tf.Module()
    module.total = tf.Variable(tf.zeros([3]))

    def add_up(x):
        step = lambda n, y: (n + 1, module.total.assign_add(y))  # noqa: E731
        return tf.while_loop(lambda n, _: n < 3, step, (0, x))[1]

    function = tf.function(add_up, autograph=False).get_concrete_function(tf.TensorSpec([3]))
    tf.saved_model.save(module, str(tmp_path), function)
    path = tmp_path / "net.tflite"
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert())
    with pytest.raises(ModelError, match=r"layer '.*' .* variable .* a loop or a branch"):
        network_of(path)


def test_an_old_bias_with_the_quantized_axis_of_its_weights(tmp_path):
    file, levels = LiteFile(), np.array([3, -4], np.int8)
    file.add("DEQUANTIZE", [file.constant(levels, quantization=quantization([0.5, 2], 3))], [2])
    file.graph.outputs = []
    file.add("ADD", [file.input("x", [2]), 1], [2], "Add", name="y")
    network = network_of(file.save(tmp_path / "net.tflite"))
    assert run_network(network, {"x": np.ones(2, np.float32)})["y"].tolist() == [2.5, -7]


def test_mediapipes_transposed_convolution(tmp_path):
    file, kernel, bias, x = LiteFile(), noise(2, 3, 2, 4), noise(2), noise(*IMAGE)
    options = np.array([1, 2, 2], "<i4").view(np.uint8)  # SAME, and the strides
    operands = [file.input("x", IMAGE), kernel, bias]
    file.add("Convolution2DTransposeBias", operands, [1, 8, 12, 2], name="y", customOptions=options)
    expected = tf.nn.conv2d_transpose(x, kernel.transpose(1, 2, 0, 3), [1, 8, 12, 2], 2) + bias
    network = network_of(file.save(tmp_path / "net.tflite"))
    assert_close(run_network(network, {"x": x}), {"y": expected.numpy()})


def test_refusals_name_each_layer_and_its_operator(tmp_path):
    file = LiteFile()
    x = file.input("x", [2, 2, 3])
    file.add("SignalWindow", [x], [2, 2, 3], name="window")
    file.graph.tensors[add_lstm(file, x)].quantization = quantization([0.1])
    file.add("RESIZE_BILINEAR", [x], [2, 2, 3], "ResizeBilinear", name="resize")
    options = np.frombuffer(flexbuffers.Dumps({"max_detections": 5}), np.uint8)
    file.add("TFLite_Detection_PostProcess", [x, 1, noise(2, 4)], [1, 5, 4], customOptions=options)
    with pytest.raises(BlockedError) as caught:
        network_of(file.save(tmp_path / "net.tflite"))
    message = str(caught.value)
    assert "pass --output-tensor x --output-tensor window" in message
    assert "'window' (SignalWindow): this operator is not supported" in message
    assert "(UNIDIRECTIONAL_SEQUENCE_LSTM): its fixed-point form is not supported" in message
    assert "'resize' (RESIZE_BILINEAR): tf2onnx can't convert it" in message


def test_joined_names_are_shortened_except_at_the_ends(tmp_path):
    file = LiteFile()
    x = file.input("in;put", [3])
    for kind, name in [("SIN", "a;b;c"), ("COS", "a;d"), ("EXP", "out;put")]:
        x = file.add(kind, [x], [3], name=name)
    file.graph.outputs = [x]
    path = file.save(tmp_path / "net.tflite")
    graph = network_of(path).model.graph
    assert [node.name for node in graph][:2] == ["a", "a_2"]
    assert (graph.inputs[0].name, graph.outputs[0].name) == ("in;put", "out;put")
    for name in ("a;d", "a_2"):
        assert [*LiteModel(path, parse_model_options(output_tensor=name)).results] == ["a", name]
