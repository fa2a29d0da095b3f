"""Opening a TorchScript archive touches no other file, unless `--trust-pickle` is given."""

import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import glowbridge
from glowbridge.cli.commands import app
from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.safety.allowlist import is_safe_operator
from glowbridge.frontend.pytorch.safety.torchscript import check_torchscript

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


class Reader(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path = str(path)

    def forward(self, x):
        return x + torch.from_file(self.path, shared=True, size=3)


class WriterOnLoad(Reader):
    def forward(self, x):
        return x + 1

    @torch.jit.export
    def __getstate__(self):
        return self.path, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[str, bool]):
        self.path, self.training = state
        torch.save(torch.ones(1), self.path)


class Plain(nn.Module):
    def forward(self, x):
        return torch.relu(x)


def scripted(module, folder):
    torch.jit.script(module).save(folder / "net.pt")
    return folder / "net.pt"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return glowbridge.compile(scripted(Plain(), tmp_path_factory.mktemp("net")), shape="x=3")


@pytest.mark.parametrize("kind", [Reader, WriterOnLoad])
def test_no_command_runs_a_file_operator(kind, bundle, tmp_path):
    path, shape = scripted(kind(tmp_path / "touched"), tmp_path), ["--shape", "x=3"]
    for command in (
        ["inspect", path, *shape],
        ["compile", path, "-o", tmp_path / "out", *shape],
        ["normalize", path, "-o", tmp_path / "out.onnx", *shape],
        ["verify", bundle.path, "--model", path],
    ):
        result = CliRunner().invoke(app, [*map(str, command)])
        assert result.exit_code == 1
        assert "--trust-pickle" in f"{result.output} {result.exception}"
    assert [*tmp_path.iterdir()] == [path]


def test_a_trusted_file_runs(tmp_path):
    path = scripted(WriterOnLoad(tmp_path / "touched"), tmp_path)
    bundle = glowbridge.compile(path, shape="x=3", trust_pickle=True)
    np.testing.assert_array_equal(bundle.run(x=np.zeros(3, np.float32))["output"], [1, 1, 1])
    assert (tmp_path / "touched").exists()


def edited(path, suffix, edit):
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, content in records.items():
            new.writestr(name, edit(content) if name.endswith(suffix) else content)
    return path


@pytest.mark.parametrize(
    "statement",
    [
        'ops.aten.save(x, "touched")',
        'torch . save(x, "touched")',
        'torch.autograd.save(x, "touched")',
        'alias = torch\n    alias.save(x, "touched")',
        'y = 1.\n    torch.save(x, "touched")',
        'getattr(torch, "save")(x, "touched")',
        '# "\n    torch.save(x, "touched") # "',
        "y = '\"'\n    torch.save(x, 'touched')\n    z = '\"'",
        "y = __torch__.torch.classes._nnapi.Compilation()",
        "y = __torch__.torch",
        "y = ops.prim.PythonOp(x)",
    ],
)
def test_other_spellings_are_refused(statement, tmp_path):
    def edit(code):
        return code.replace(b"return ", f"{statement}\n    return ".encode())

    with pytest.raises(ModelError, match="--trust-pickle"):
        check_torchscript(edited(scripted(Plain(), tmp_path), ".py", edit))


@pytest.mark.parametrize("call", ['x.save("{}")', '"{}".from_file(True, 3)'])
def test_pytorch_has_no_file_operator_as_a_method(call, tmp_path):
    """The check relies on this, as it lets every method through."""
    statement = f"{call.format(tmp_path / 'touched')}\n    return ".encode()
    path = edited(scripted(Plain(), tmp_path), ".py", lambda c: c.replace(b"return ", statement))
    with pytest.raises(RuntimeError, match="has no attribute or method"):
        torch.jit.load(path)


def test_a_native_object_in_the_pickle_is_refused(tmp_path):
    content = b"\x80\x02c__torch__.torch.classes._nnapi\nCompilation\n)\x81."
    with pytest.raises(ModelError, match=r"_nnapi.*--trust-pickle"):
        check_torchscript(edited(scripted(Plain(), tmp_path), "/constants.pkl", lambda _: content))


def test_the_operators_that_take_unknown_text_are_those_that_touch_files():
    """If a new PyTorch adds to these, decide whether the newcomers are harmless."""
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::")]
    names = {s.name.removeprefix("aten::") for s in schemas if "RRef" not in str(s)}
    assert {name for name in names if not is_safe_operator("aten", name)} == {"from_file", "save"}


class Awkward(nn.Module):
    """Its own names and text look like what the check refuses."""

    def __init__(self):
        super().__init__()
        self.ops = nn.ModuleDict({"lambda": nn.Linear(8, 8), "0": nn.GELU("tanh")})
        self.save, self.classes, self.gain = [1, 2], {"café": 1.5}, 1 + 2j

    def forward(self, x):
        assert x.dim() == 3, f"torch.save('{x.dim()}') # \"é\" \\"
        for layer in self.ops.values():
            x = layer(x)[..., :] * self.classes["café"]
        return torch.einsum("abc->acb", x).clamp(max=float("inf")) * len(self.save) + 1e-5


def converted():
    ao = torch.ao.quantization
    layers = ao.QuantStub(), nn.Conv1d(4, 4, 1), nn.Linear(8, 8), ao.DeQuantStub()
    module = nn.Sequential(*layers).eval()
    module.qconfig = ao.default_qconfig
    (module := ao.prepare(module))(torch.randn(1, 4, 8))
    return ao.convert(module)


@pytest.mark.parametrize(
    "build",
    [
        Awkward,
        converted,
        lambda: nn.LSTM(8, 4, bidirectional=True),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1),
        lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Upsample(scale_factor=2), nn.MaxPool1d(2)),
        lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRU(8, 4))),
    ],
)
def test_ordinary_models_pass(build, tmp_path):
    module, x = build().eval(), torch.randn(1, 4, 8)
    is_sequential_gru = any("GRU" in type(part).__name__ for part in module.modules())
    script = torch.jit.script(module[0] if is_sequential_gru else module)
    for form in (script, torch.jit.freeze(script), torch.jit.trace(module, x, check_trace=False)):
        form.save(tmp_path / "net.pt", _extra_files={"config.txt": "{}"})
        assert check_torchscript(tmp_path / "net.pt") is None
