"""Reading ONNX files and their external data, and the errors for files that can't be read."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.graphs import noise, parse

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.frontend import load_model
from glowbridge.options import ModelOptions


def dense(opset=17):
    return parse(
        "dense (float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }", opset, w=noise(8, 8)
    )


def load(model, examples=None):
    return load_model(model, examples, ModelOptions())


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "net.onnx"
    path.parent.mkdir()
    onnx.save(dense(), path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


def test_a_file_and_a_proto_load_as_given(tmp_path):
    onnx.save(dense(), tmp_path / "2-layer.v1.onnx")
    from_file, from_proto = load(str(tmp_path / "2-layer.v1.onnx")), load(dense(), noise(1, 8))
    assert from_file.proto == from_proto.proto == dense()
    assert (from_file.name, from_proto.name) == ("2-layer.v1", "dense")
    assert list(from_proto.examples) == ["x"]


def test_onnx_users_need_no_torch(external):
    script = (
        "import sys; from glowbridge.frontend import load_model;"
        "from glowbridge.options import ModelOptions;"
        "load_model(sys.argv[1], None, ModelOptions()); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, external], check=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (dense().SerializeToString()[:100], "truncated"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (b"\x08\x07", "no graph"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04", "PyTorch"),
        (dense(6).SerializeToString(), "opset 6"),
        (dense(99).SerializeToString(), "opset 99"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=rf"net\.onnx.*{message}"):
        load(tmp_path / "net.onnx")


def test_things_that_are_no_file(tmp_path):
    with pytest.raises(ModelError, match="No such file"):
        load(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="is a folder"):
        load(tmp_path)
    with pytest.raises(UsageError, match="not dict"):
        load({})
    with pytest.raises(UsageError, match="inputs are 'x'"):
        load(dense(), {"z": noise(1, 8)})


def test_external_data_is_loaded(external):
    [weights] = load(external).proto.graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weights), noise(8, 8))
    with pytest.raises(ModelError, match="external file"):
        load(onnx.load(external, load_external_data=False))


def test_short_or_missing_external_data(external):
    data = external.with_suffix(".data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"net\.data.*too short"):
        load(external)
    data.unlink()
    with pytest.raises(ModelError, match=r"net\.data.*No such file"):
        load(external)


@pytest.mark.parametrize("by_link", [False, True])
def test_external_data_stays_in_the_models_folder(external, tmp_path, by_link):
    data = external.with_suffix(".data")
    moved = data.rename(tmp_path / "elsewhere.data")
    if by_link:
        data.symlink_to(moved)
    else:
        model = onnx.load(external, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../elsewhere.data"
        external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(external)


def test_a_download_cache_links_the_model_and_its_data_into_one_store(external, tmp_path):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    for digest, link in (("a1", external), ("b2", external.with_suffix(".data"))):
        link.rename(blobs / digest)
        link.symlink_to(f"../blobs/{digest}")
    [weights] = load(external).proto.graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weights), noise(8, 8))
