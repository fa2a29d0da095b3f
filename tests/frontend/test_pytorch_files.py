"""Reading each kind of PyTorch file, with and without `--module` and `--trust-pickle`."""

import argparse
import io
import json
import pathlib
import runpy
import sys
import zipfile
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from support.graphs import assert_close, noise, run
from torch import nn

from glowbridge.core.errors import GlowbridgeError, ModelError, ToolError
from glowbridge.frontend import load_model
from glowbridge.frontend.pytorch.checkpoint.selection import load_weights
from glowbridge.frontend.pytorch.checkpoint.state_dicts import find_state_dicts
from glowbridge.frontend.pytorch.safety.pickles import load_weights_only
from glowbridge.options import parse_model_options

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:pickle_load_args")

NET = """
from torch import nn
from blocks import block

class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        print("building")
        self.body, self.head = block(), nn.Linear(5, classes)

    def forward(self, x):
        from late import GAIN
        return self.head(self.body(x)) * GAIN
"""
BLOCKS = """
from torch import nn
def block():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.BatchNorm1d(5), nn.Dropout())
"""
X = noise(2, 4)


class Twin(nn.Module):
    """`Net`, where the tests can import it."""

    def __init__(self, classes=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.BatchNorm1d(5), nn.Dropout())
        self.head = nn.Linear(5, classes)
        self.body[2].running_mean.normal_()
        self.eval()

    def forward(self, x):
        return self.head(self.body(x)) * 2


class Toucher:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.fixture
def code(tmp_path):
    folder = tmp_path / "code"
    folder.mkdir()
    for name, text in {"net": NET, "blocks": BLOCKS, "late": "GAIN = 2"}.items():
        (folder / f"{name}.py").write_text(text)
    return folder


def load(path, **flags):
    return load_model(path, None, parse_model_options(**{"shape": "x=2x4", **flags}))


def saved(content, folder, **how):
    torch.save(content, folder / "saved.bin", **how)
    return folder / "saved.bin"


def prefixed(prefix, module):
    return {prefix + key: tensor for key, tensor in module.state_dict().items()}


def filled(path):
    return load_weights(lambda: Twin(seed=9), find_state_dicts(load_weights_only(path)), path)


def assert_computes(source, module, x=X):
    expected = {"output": module(torch.from_numpy(x)).detach().numpy()}
    assert_close(run(source.proto, {"x": x}), expected)
    assert_close(source.run_original({"x": x}), expected)


def test_safetensors_with_a_class_that_imports_its_siblings(code, tmp_path, capfd):
    safetensors.torch.save_file(Twin(7).state_dict(), tmp_path / "net.onnx")
    before = sorted(code.iterdir())
    source = load(tmp_path / "net.onnx", module=f"{code}/net.py:Net", module_arg="classes=7")
    assert_computes(source, Twin(7))
    assert sorted(code.iterdir()) == before
    assert not {"net", "blocks", "late"} & sys.modules.keys()
    assert capfd.readouterr() == ("", "")


EXTRAS = {
    "args": argparse.Namespace(rate=0.1, data=pathlib.Path("data")),
    "best": np.float64(0.9),
    "curve": np.arange(3),
    "history": defaultdict(list, loss=[1.0]),
    "loss": torch.tensor(0.5),
    "optimizer": {"state": {0: {"step": torch.tensor(1.0)}}},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        Twin().state_dict(),
        {"state_dict": prefixed("module.", Twin()), **EXTRAS},
        {"run": {"model_state_dict": prefixed("_orig_mod.module.", Twin())}},
        {k.replace("body.", "body._orig_mod."): v for k, v in Twin().state_dict().items()},
        {"state_dict": {**prefixed("model.", Twin()), "loss.weight": torch.ones(3)}},
        {"model": Twin().state_dict(), "ema": Twin().state_dict()},
        {"critic": nn.Linear(2, 2).state_dict(), "generator": Twin().state_dict()},
        {k: v for k, v in Twin().state_dict().items() if "num_batches" not in k},
    ],
)
def test_weights_are_found(content, zipped, tmp_path):
    module, _ = filled(saved(content, tmp_path, _use_new_zipfile_serialization=zipped))
    torch.testing.assert_close(module.state_dict(), Twin().state_dict(), rtol=0, atol=0)


def test_half_precision_from_a_gpu(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _storage: "cuda:0")
        path = saved(Twin().half().state_dict(), tmp_path)
    assert b"cuda:0" in path.read_bytes()
    torch.testing.assert_close(filled(path)[0].state_dict(), Twin().half().float().state_dict())


@pytest.mark.parametrize(
    ("content", "locations"),
    [
        ({"model": Twin().state_dict(), "ema": Twin(seed=1).state_dict()}, "'model'.*'ema'"),
        (prefixed("model.", Twin()) | prefixed("ema.", Twin(seed=1)), "'model.'.*'ema.'"),
    ],
)
def test_ambiguous_weights_are_named(content, locations, tmp_path):
    with pytest.raises(ModelError, match=f"several.*{locations}"):
        filled(saved(content, tmp_path))


def test_every_misfit_is_listed(tmp_path):
    weights = prefixed("module.", Twin(4)) | {"module.spare": torch.ones(1)}
    del weights["module.body.0.bias"]
    expected = r"missing.*'body.0.bias'\n.*spare'\n.*'head.weight' \(4x5 in the file, 3x5 in Twin"
    with pytest.raises(ModelError, match=expected):
        filled(saved(weights, tmp_path))


def test_weights_alone_are_explained(tmp_path):
    expected = r"(?s)not a model.*'body.0.weight' \(5x4\).*2 linear.*1 batch norm.*--module FILE"
    with pytest.raises(ModelError, match=expected):
        load(saved({"model": Twin().state_dict()}, tmp_path))


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (NET, "Nett", "no 'Nett'. The closest are 'Net'"),
        ("def Net(:", "Net", "can't be imported: SyntaxError"),
        ("import absent_thing", "Net", "No module named 'absent_thing'"),
        ("raise SystemExit(2)", "Net", "can't be imported: SystemExit"),
        ("def make(width): pass", "make", "'width'.*--module-arg"),
        ("def make(): return 3", "make", "gives int"),
    ],
)
def test_faults_in_the_users_code_are_one_line(text, name, message, code, tmp_path):
    (code / "net.py").write_text(text)
    with pytest.raises(GlowbridgeError, match=message) as caught:
        load(saved(Twin().state_dict(), tmp_path), module=f"{code}/net.py:{name}")
    assert "\n" not in str(caught.value)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = saved(Twin().state_dict(), tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ToolError, match=r"glowbridge\[torch\]"):
        load(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(zipped, tmp_path):
    content = {"model": Twin().state_dict(), "extra": Toucher(tmp_path / "ran")}
    with pytest.raises(ModelError, match="--trust-pickle"):
        load(saved(content, tmp_path, _use_new_zipfile_serialization=zipped))
    assert not (tmp_path / "ran").exists()


def test_a_module_pickled_by_a_training_script(code, tmp_path, monkeypatch):
    path = tmp_path / "whole.pt"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "blocks", type(sys)("blocks"))
        exec(BLOCKS, vars(sys.modules["blocks"]))
        (code / "train.py").write_text(f"{NET}\nimport torch; net = Net(); {SAVE}")
        given = {"weights": Twin().state_dict(), "path": path}
        runpy.run_path(str(code / "train.py"), given, "__main__")
    with pytest.raises(ModelError, match=r"__main__\.Net.*--trust-pickle"):
        load(path)
    assert_computes(load(path, trust_pickle=True, module=f"{code}/net.py:Net"), Twin())


SAVE = "net.load_state_dict(weights); torch.save({'model': net}, path)"


@pytest.mark.parametrize("traced", [True, False])
def test_torchscript(traced, tmp_path):
    script = torch.jit.trace(Twin(), torch.from_numpy(X)) if traced else torch.jit.script(Twin())
    script.train(not traced).save(tmp_path / "net.pth")
    assert_computes(load(tmp_path / "net.pth"), Twin())


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "net.pt2"
    batch = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(Twin(), (torch.ones(2, 4),), dynamic_shapes=batch), path)
    return path


def rewritten(archive, folder, edit):
    with zipfile.ZipFile(archive) as old:
        records = {name.removeprefix("net/"): old.read(name) for name in old.namelist()}
    edit(records)
    with zipfile.ZipFile(folder / "edited.pt", "w") as new:
        for name, content in records.items():
            new.writestr(f"net/{name}", content)
    return folder / "edited.pt"


def test_an_exported_program_at_another_batch_size_runs_no_guards(archive, tmp_path):
    def add_guard(records):
        program = json.loads(records["models/model.json"])
        program["guards_code"] = [f"open({str(tmp_path / 'ran')!r}, 'w')"]
        records["models/model.json"] = json.dumps(program)

    source = load(rewritten(archive, tmp_path, add_guard), shape="x=3x4")
    assert_computes(source, Twin(), noise(3, 4))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("record", "old", "new"),
    [
        ("data/sample_inputs/model.pt", None, None),
        ("data/weights/model.pt", None, None),
        ("data/aotinductor/model/model.so", None, None),
        ("data/weights/model_weights_config.json", b'"use_pickle": false', b'"use_pickle": true'),
        ("models/model.json", b"Symbol(", b"print("),
        ("models/model.json", b"torch.ops.aten.relu.default", b"torch.load"),
        ("models/model.json", b"aten.relu.default", b"aten.from_file.default"),
        ("models/model.json", b"aten.relu.default", b"aten.save.default"),
        ("models/model.json", b"aten.relu.default", b"aten.__class__.mro"),
        ("models/model.json", b'"forward_arg_names": ["x"]', b'"forward_arg_names": ["x=f()"]'),
    ],
)
def test_an_exported_program_runs_no_code(record, old, new, archive, tmp_path):
    def edit(records):
        torch.save((Toucher(tmp_path / "ran"),), pickled := io.BytesIO())
        records[record] = records[record].replace(old, new) if old else pickled.getvalue()

    with pytest.raises(ModelError, match=r"could run any code.*--trust-pickle"):
        load(rewritten(archive, tmp_path, edit))
    assert not (tmp_path / "ran").exists()


def test_a_program_in_training_mode_is_refused(tmp_path):
    torch.export.save(torch.export.export(Twin().train(), (torch.ones(2, 4),)), tmp_path / "a.pt2")
    with pytest.raises(ModelError, match="training mode"):
        load(tmp_path / "a.pt2")
