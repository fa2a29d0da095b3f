"""The IR's printer, and `--dump-ir`, which writes the IR after each pass."""

import numpy as np
import onnx
import pytest
from support.backend import HOST, Net
from support.graphs import parse
from typer.testing import CliRunner

import glowbridge
from glowbridge.backends.builtin.ir.printer import print_program
from glowbridge.backends.builtin.lower import lower
from glowbridge.backends.builtin.passes import PASSES, optimize
from glowbridge.cli.commands import app
from glowbridge.core.errors import GlowbridgeError, UsageError
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

DENSE = """\
# Images are channels-last, so a view's axes may be in another order than the model's.
input @x0: float32[2, 3]
input @x1: float32[4]
output @Relu2_0: float32[2, 4]
constant %c0: float32[4, 3]

# fc, add, relu
@Relu2_0[2, 4] = MatMul
  a: @x0[2, 3]
  b: %c0[3, 4] strides [1, 3]
  expr: v1
    v0 = float32 add(arg0, load(@x1[2, 4] strides [0, 1]))
    v1 = float32 clamp_min(v0, 0.0)
"""


def dense(name="fc"):
    net = Net()
    y = net.node("Gemm", net.input(2, 3), np.full((4, 3), 0.4375, np.float32), transB=1, name=name)
    net.node("Relu", net.node("Add", y, net.input(4), name="add"), name="relu")
    return net


def printed(network):
    return print_program(optimize(lower(network), HOST)[0])


def test_a_fused_layer_is_printed_with_its_views_and_epilogue():
    assert printed(dense().network()) == DENSE


def test_a_loop_body_is_indented():
    text = """g (float[3] x) => (float[] y) {
        y = Loop(trips, yes, x) <body = b (int64 i, bool c, float[] u) => (bool c, float[] v) {
            [inner] v = Tanh(u)
        }>
    }"""
    model = parse(text, trips=np.int64(500), yes=np.bool_(True))
    lines = printed(normalize(model, ModelOptions(no_state=True))).splitlines()
    assert {"  trip_count: 500", "  entry:", "  latch:"} < set(lines)
    assert lines[lines.index("  body:") + 1] == "    # inner, y"
    assert any(line.startswith("        v0 = float32 tanh(load(") for line in lines)


def test_a_shared_subexpression_is_printed_once():
    net = Net()
    x = net.input(3)
    for _ in range(20):
        x = net.node("Mul", x, x)
    assert printed(net.network()).count(" mul(") == 20


def test_a_name_stays_on_its_line():
    assert '# "two\\nlines", add, relu\n' in printed(dense("two\nlines").network())


def test_each_stage_is_dumped_and_the_bundle_is_the_same(tmp_path):
    model, folder = tmp_path / "net.onnx", tmp_path / "new" / "ir"
    onnx.save(dense().model(), model)
    glowbridge.compile(model, output=tmp_path / "plain", verify=False)
    command = ["compile", model, "-o", tmp_path / "dumped", "--dump-ir", folder, "--no-verify"]
    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    plain, dumped = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("plain", "dumped")
    )
    assert plain == dumped
    stages = ["lower", *(run.__name__ for run in PASSES), "final"]
    files = sorted(folder.iterdir())
    assert [path.name for path in files] == [f"{i:02}-{x}.ir" for i, x in enumerate(stages)]
    assert " = Map" in files[0].read_text()
    assert " = Map" not in files[-1].read_text()


def test_only_an_earlier_dump_is_replaced(tmp_path):
    (tmp_path / "notes.ir").write_text("mine")
    for name in ("old", "new"):
        glowbridge.compile(dense(name).model(), name="net", dump_ir=tmp_path, verify=False)
        assert f"# {name}\n" in (tmp_path / "00-lower.ir").read_text()
    next(tmp_path.glob("*-final.ir")).write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UsageError, match=r"final\.ir, which is not an earlier dump"):
        glowbridge.compile(dense().model(), name="net", dump_ir=tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert before[tmp_path / "notes.ir"] == b"mine"


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(GlowbridgeError, match="file is not a folder"):
        glowbridge.compile(dense().model(), name="net", dump_ir=tmp_path / "file" / "ir")
    with pytest.raises(UsageError, match="give --dump-ir another folder"):
        glowbridge.compile(dense().model(), name="net", dump_ir=tmp_path / ("x" * 300))


def test_glow_refuses_to_dump(tmp_path):
    with pytest.raises(UsageError, match="--dump-ir is for the built-in back end"):
        glowbridge.compile(dense().model(), backend="glow", dump_ir=tmp_path)
