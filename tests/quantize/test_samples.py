"""The forms of calibration data that are accepted, and the errors for the others."""

import numpy as np
import pytest
from support import small_models
from support.graphs import noise, parse
from support.quantizing import perceptron, quantizing

from glowbridge import InputError, ModelError, UsageError
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions, parse_model_options
from glowbridge.quantize import read_samples

X = noise(30, 12)


def read(data, model=None, **options):
    network = normalize(model or perceptron(), ModelOptions(**options))
    return read_samples(data, network, {}, hold_out=True)


def rows(samples):
    return np.concatenate([sample["x"] for sample in samples])


def with_value(value):
    spoilt = X.copy()
    spoilt[7, 3] = value
    return spoilt


@pytest.mark.parametrize("array", [X, X[:, None], X.astype(">f4")])
def test_every_fifth_sample_is_held_out(array):
    samples = read({"x": array})
    np.testing.assert_array_equal(rows(samples.evaluation), X[4::5], strict=True)
    np.testing.assert_array_equal(rows(samples.calibration), np.delete(X, np.s_[4::5], 0))
    assert not samples.notices


def saved(folder, arrays):
    folder.mkdir()
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def test_one_input_takes_samples_in_any_form(tmp_path):
    np.save(tmp_path / "a.npy", X.astype(np.float64))
    np.savez(tmp_path / "a.npz", X)
    files = saved(tmp_path / "files", {f"clip{index}": row for index, row in enumerate(X)})
    (files / "._clip0.npy").write_text("macOS leaves these")
    (files / "labels.txt").touch()
    for data in (
        *(tmp_path / "a.npy", tmp_path / "a.npz", files, X, {"features": X.astype(np.float64)}),
        saved(tmp_path / "batches", {"a": X[:1], "b": X[1:20], "c": X[20:, None]}),
        saved(tmp_path / "by_name", {"x": X}),
    ):
        samples = read(parse_model_options(quantize="int8", calibration=data).quantize.calibration)
        np.testing.assert_array_equal(rows(samples.evaluation), X[4::5], strict=True)


def test_a_folder_of_steps_or_images(tmp_path):
    steps, images = noise(30, 2, 1, 3), noise(5, 3, 12, 12)
    samples = read(saved(tmp_path / "a", dict(enumerate(steps))), small_models.recurrent())
    np.testing.assert_array_equal([sample["x"] for sample in samples.evaluation], steps[24:])
    folder = saved(tmp_path / "b", dict(enumerate(images)))
    [last] = read(folder, small_models.classifier(), layout="nhwc").evaluation
    np.testing.assert_array_equal(last["image"][0], images[4].transpose(1, 2, 0))


def test_a_bad_folder_is_refused_with_its_file(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.npy files"):
        read(tmp_path)
    with pytest.raises(InputError, match=r"7\.npy: 'x' holds NaN"):
        read(saved(tmp_path / "a", dict(enumerate(with_value(np.nan)))))
    with pytest.raises(InputError, match=r"labels\.npy: 'x' has the shape 30,"):
        read(saved(tmp_path / "b", {"x": X, "labels": X[:, 0]}))


def test_several_inputs_need_names(tmp_path):
    model = parse("g (float[1,12] x, float[1,12] z) => (y) { y = Add(x, z) }")
    [first, *_] = read(saved(tmp_path / "a", {"x": X, "z": -X}), model).evaluation
    np.testing.assert_array_equal([first["x"][0], first["z"][0]], [X[4], -X[4]])
    with pytest.raises(InputError, match="has no name, and the model takes 'x', 'z'"):
        read(tmp_path / "a/x.npy", model)
    with pytest.raises(InputError, match="'arr_0', which names no input"):
        read({"x": X, "arr_0": X}, model)


def test_a_sample_may_lack_any_axes_of_length_one():
    model = parse("g (float[1,1,3,1,4] x) => (y) { y = Relu(x) }")
    for shape in [(30, 3, 4), (30, 1, 3, 4), (30, 3, 1, 4)]:
        [first, *_] = read({"x": X.reshape(shape)}, model).evaluation
        np.testing.assert_array_equal(first["x"], X[4].reshape(1, 1, 3, 1, 4), strict=True)
    for shape in [(30, 4, 3), (30, 12), (120, 3), (30, 3, 4, 1)]:
        with pytest.raises(InputError, match="has the shape"):
            read({"x": X.reshape(shape)}, model)


@pytest.mark.parametrize(
    ("places", "named"), [([3], "sample 3"), ([4], "sample 4"), ([50, 7], "samples 7, 50")]
)
def test_wild_samples_are_named_and_no_layer_is_blamed(places, named):
    x = noise(60, 12)
    x[places, 2] = -1e4
    made = quantizing(perceptron(), quantize="int8", calibration={"x": x})
    [notice] = made.result.network.notices
    assert f"for 'x' reaches 1e+04 in {named} " in notice
    assert not any("--keep-float" in warning for warning in made.accuracy_of_model().warnings)


def test_loud_and_quiet_samples_alike_are_not_wild():
    assert not read({"x": np.concatenate([X, X * 1000, X * 0])}).notices


def test_layers_that_stay_float_for_their_range_are_named():
    data = {"x": X * np.float32(1e36)}
    made = quantizing(perceptron(), quantize="int8", calibration=data)
    layers, nothing = made.result.network.notices
    assert "in float: 'fc0', 'fc1', 'fc2'" in layers and "no layer compute in integers" in nothing
    with pytest.raises(ModelError, match=r"quantizes nothing: .* in float: 'fc0'"):
        quantizing(perceptron((12, 2)), quantize="int8", calibration=data)


def test_an_output_that_overflows_is_not_called_accurate():
    model = perceptron(change=lambda weights: [w.fill(1e3) for w in weights.values()])
    made = quantizing(model, quantize="int8", calibration={"x": np.abs(X) * np.float32(1e36)})
    assert "top-1 agreement -, nothing finite to compare" in made.accuracy_of_model().summary


def test_a_stream_gives_up_its_end():
    steps = noise(30, 2, 1, 3)
    samples = read({"x": steps[:, :, 0]}, small_models.recurrent())
    np.testing.assert_array_equal([sample["x"] for sample in samples.evaluation], steps[24:])


def test_rows_fill_batches():
    samples = read({"x": X}, perceptron(batch=4))
    assert len(samples.calibration) + len(samples.evaluation) == 7
    assert "the last 2 rows of 'x'" in samples.notices[0]


def test_images_may_be_in_either_layout():
    images = noise(25, 3, 12, 12)
    for given in (images, images.transpose(0, 2, 3, 1)):
        samples = read({"image": given}, small_models.classifier(), layout="nhwc")
        np.testing.assert_array_equal(
            samples.evaluation[0]["image"][0], images[4].transpose(1, 2, 0)
        )


@pytest.mark.parametrize(
    ("array", "notice", "kind"),
    [
        (X[:1], "none is held out", "calibration"),
        (X[:3], "3 calibration samples", "held-out"),
        (X * 0, "one value throughout", "held-out"),
    ],
)
def test_poor_data_gets_a_notice(array, notice, kind):
    samples = read({"x": array})
    assert notice in samples.notices[0] and samples.description == kind
    assert samples.calibration and samples.evaluation


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": X, "y": X}, r"'y', which names no input. The model takes 'x' \(float32 1x12\)"),
        ({}, "no array 'x'"),
        ({"x": X[:, :11]}, "shape 30x11, but the model takes 1x12; give N samples as Nx1x12"),
        ({"x": X.T}, "shape 12x30"),
        ({"x": np.float32(1)}, "shape scalar"),
        ({"x": X.astype(np.float64) * 1e300}, "too large for float32"),
        ({"x": X.astype(np.uint8)}, "is uint8"),
        ({"x": [[1.0], [1.0, 2.0]]}, "not an array of numbers"),
        ({"x": X[:0]}, "'x' is empty"),
        ({"x": with_value(np.nan)}, r"holds NaN at \[7, 3\]"),
        ({"x": with_value(-np.inf)}, r"holds an infinity at \[7, 3\]"),
    ],
)
def test_wrong_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_inputs_need_as_many_samples():
    model = parse("g (float[1,12] x, float[1,12] z) => (y) { y = Add(x, z) }")
    with pytest.raises(InputError, match="30 for 'x', 29 for 'z'"):
        read({"x": X, "z": X[1:]}, model)


def test_files_that_are_not_plain_arrays(tmp_path):
    path = tmp_path / "data.npz"
    with pytest.raises(InputError, match="can't read"):
        read(path)
    np.savez(path, x=X)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"data\.npz is not a \.npz or \.npy file"):
        read(path)
    np.savez(path, x=np.array([{}], object))
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        read(path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantize": "int4"}, "takes int8 or weights"),
        ({"quantize": "int8"}, "needs --calibration"),
        ({"calibration": "data.npz"}, "--calibration needs --quantize"),
        ({"keep_float": "fc"}, "--keep-float needs --quantize"),
        ({"quantize": "weights", "int8_io": True}, "--int8-io needs --quantize int8"),
        ({"quantize": "int8", "calibration": 5}, "not a int"),
    ],
)
def test_flags_that_do_not_go_together(flags, message):
    with pytest.raises(UsageError, match=message):
        parse_model_options(**flags)


def test_a_missing_input_that_could_be_state_gets_the_flag():
    model = parse("g (float[1,3,4] x, float[1,3,4] s) => (y) { y = Add(x, s) }")
    with pytest.raises(InputError, match="--state s=OUTPUT"):
        read({"x": X}, model)


def test_an_int8_model_is_refused_before_its_data_is_read():
    once = quantizing(perceptron(), quantize="int8", calibration={"x": noise(9, 12)}, int8_io=True)
    with pytest.raises(ModelError, match="quantized already"):
        quantizing(once.result.proto, quantize="int8", calibration={"x": noise(9, 12)})
