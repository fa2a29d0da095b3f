"""Recurrent state is carried only along time, and only if steps then equal one long run."""

import numpy as np
import onnx
import pytest
import torch
from support.graphs import noise, parse, run
from torch import nn
from typer.testing import CliRunner

import glowbridge
from glowbridge import pipeline
from glowbridge.cli.commands import app


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class DualPath(nn.Module):
    """Takes (batch, time, frequency). One GRU runs over frequency, and the other over time."""

    def __init__(self, bidirectional=False):
        super().__init__()
        self.across = nn.GRU(1, 2, batch_first=True, bidirectional=bidirectional)
        self.along = nn.GRU(16 if bidirectional else 8, 2, batch_first=True)

    def forward(self, x):
        bands = self.across(x.reshape(-1, 4, 1))[0]
        return self.along(bands.reshape(len(x), x.shape[1], -1))[0]


class Around(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.before, self.gru, self.after = before, nn.GRU(4, 3, batch_first=True), after

    def forward(self, x):
        return self.after(self.gru(self.before(x))[0])


def call(module, x):
    with torch.no_grad():
        return module(torch.from_numpy(x)).numpy()


def assert_steps_equal_one_long_run(bundle, module, shape):
    x = noise(shape[0], 4 * shape[1], shape[2])
    steps = [bundle.step(x=part)["output"] for part in np.split(x, 4, 1)]
    np.testing.assert_allclose(np.concatenate(steps, 1), call(module, x), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "bidirectional"),
    [
        pytest.param((1, 1, 4), False, marks=pytest.mark.slow),
        pytest.param((1, 4, 4), True, marks=pytest.mark.slow),
        ((2, 3, 4), False),
    ],
)
def test_a_layer_over_frequency_starts_afresh_in_each_frame(shape, bidirectional, tmp_path):
    module = DualPath(bidirectional)
    bundle = glowbridge.compile(module, noise(*shape), tmp_path)
    assert [state.input for state in bundle.manifest.states] == [
        "gru_h" if bidirectional else "gru1_h"
    ]
    assert bundle.manifest.streamable and bundle.manifest.steps is None
    assert_steps_equal_one_long_run(bundle, module, shape)
    assert pipeline.verify_existing_bundle(tmp_path).status == "passed"


def test_a_lone_layer_says_how_steps_join_up():
    module, x = Around(after=lambda y: y[:, -1]), noise(1, 3, 4)
    (notice,) = glowbridge.compile(module, x, verify=False).manifest.notices
    assert "along axis 1 of input 'x'" in notice and "--no-state" in notice
    afresh = glowbridge.compile(module, x, no_state=True, verify=False)
    assert not afresh.manifest.notices
    for _ in range(2):
        np.testing.assert_allclose(afresh.step(x=x)["output"], call(module, x), atol=1e-5)


@pytest.mark.slow
def test_where_either_axis_may_be_time_the_user_chooses():
    class Grid(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.columns = nn.GRU(1, 2), nn.GRU(2, 2)

        def forward(self, x):
            return self.columns(self.rows(x)[0].transpose(0, 1))[0]

    module, x = Grid(), noise(3, 4, 1)
    bundle = glowbridge.compile(module, x, verify=False)
    assert not bundle.manifest.states
    assert "either may be time" in bundle.manifest.notices[0]
    asked = glowbridge.compile(module, x, carry_state="columns").manifest
    assert [state.input for state in asked.states] == ["gru1_h"] and asked.streamable


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (lambda: Around(before=lambda x: x.reshape(1, -1, 2, 4).mean(2)), (1, 4, 4)),
        (lambda: Around(after=lambda y: y.repeat_interleave(2, 1)), (1, 2, 4)),
    ],
    ids=["strided", "upsampled"],
)
@pytest.mark.slow
def test_running_the_module_shows_a_time_axis_that_its_graph_hides(module, shape, tmp_path):
    module = module()
    bundle = glowbridge.compile(module, noise(*shape), tmp_path)
    assert_steps_equal_one_long_run(bundle, module, shape)
    assert pipeline.verify_existing_bundle(tmp_path).status == "passed"


@pytest.mark.parametrize(
    "module",
    [
        lambda: Around(before=lambda x: x / x.shape[1]),
        lambda: Around(after=lambda y: y.mean(1)),
        lambda: Around(after=lambda y: y.softmax(1)),
    ],
    ids=["length as a number", "mean", "softmax"],
)
@pytest.mark.slow
def test_without_a_long_run_steps_equal_consecutive_calls(module, tmp_path):
    module, x = module(), noise(1, 3, 4)
    bundle = glowbridge.compile(module, x, tmp_path)
    assert not bundle.manifest.states
    assert "each call starts afresh" in bundle.manifest.notices[0]
    for _ in range(2):
        np.testing.assert_allclose(bundle.step(x=x)["output"], call(module, x), atol=1e-5)
    assert pipeline.verify_existing_bundle(tmp_path).status == "passed"


def undeclared(direction, declared=""):
    count = 2 if direction == "bidirectional" else 1
    return parse(
        f"""g (float[2, 1, 3] x {declared}) => (float[] y) {{
            y = GRU<hidden_size = 4, direction = "{direction}">(x, W, R, "", "", memory)
        }}""",
        9,
        W=noise(count, 12, 3),
        R=noise(count, 12, 4),
    )


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_what_a_model_reads_by_name_is_in_the_header(direction, tmp_path):
    onnx.save(undeclared(direction), tmp_path / "net.onnx")
    words = ["model-compiler", f"-m={tmp_path}/net.onnx", f"-emit-bundle={tmp_path}/out"]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 0, result.output
    assert "#define NET_memory " in (tmp_path / "out/net.h").read_text()

    bundle, sound = (
        glowbridge.load(tmp_path / "out"),
        undeclared(direction, ", float[n,1,4] memory"),
    )
    feeds = {"x": noise(2, 1, 3), "memory": noise(*bundle.manifest.inputs[1].shape)}
    first = bundle.step(feeds)["y"]
    np.testing.assert_allclose(first, run(sound, feeds)["y"], atol=1e-5)
    # A layer that reads backwards has no state to pass on.
    feeds["memory"] = first[-1] if direction == "forward" else feeds["memory"]
    np.testing.assert_allclose(bundle.step(x=feeds["x"])["y"], run(sound, feeds)["y"], atol=1e-5)
