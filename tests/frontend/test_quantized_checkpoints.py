"""Loading the checkpoint of a quantized module into the float class that it was made from."""

import pytest
import torch
from support.graphs import noise
from torch import nn
from torch.ao import quantization

from glowbridge.core.errors import ModelError
from glowbridge.frontend import load_model
from glowbridge.frontend.pytorch.checkpoint.selection import load_weights
from glowbridge.frontend.pytorch.checkpoint.state_dicts import find_state_dicts
from glowbridge.frontend.pytorch.quantized import convert_calibrated
from glowbridge.frontend.pytorch.safety.pickles import contains_stub, load_weights_only
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions
from glowbridge.quantize import fuse_qdq

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.from_numpy(noise(8, 2, 4, 4))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv, self.bn, self.relu = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4, 1e-2), nn.ReLU()
        self.second, self.skip = nn.Conv2d(4, 4, 1), nn.quantized.FloatFunctional()
        self.head = nn.Sequential(nn.Hardswish(), nn.Flatten(), nn.Dropout(), nn.Linear(64, 5))

    def forward(self, x):
        x = self.relu(self.bn(self.conv(self.quant(x))))
        return self.dequant(self.head(self.skip.add(x, self.second(x))))


class Recurrent(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 6, layers), nn.GRU(6, 6)
        self.cell, self.head = nn.LSTMCell(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.cell(self.gru(self.lstm(x[0])[0])[0][-1])[0])


def trained(qconfig):
    torch.manual_seed(1)
    module = quantization.fuse_modules_qat(Residual(), [["conv", "bn", "relu"]])
    module.qconfig = qconfig
    module = quantization.prepare_qat(module)
    for x in X.split(4):
        module(x)
    return module.eval()


@pytest.fixture
def loaded(tmp_path):
    def load(build, content):
        torch.save(content, path := tmp_path / "net.pth")
        return load_weights(build, find_state_dicts(load_weights_only(path)), path)

    return load


def assert_same_results(ours, theirs):
    for module in (ours, theirs):
        module.eval().apply(quantization.disable_observer)
    for x in (X, X * 3):
        torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=0)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(("engine", "version"), [("x86", 1), ("x86", 0), ("qnnpack", 1)])
def test_a_prepared_or_converted_module(engine, version, converted, loaded):
    saved = trained(quantization.get_default_qat_qconfig(engine, version))
    saved = quantization.convert(saved) if converted else saved
    module, [notice] = loaded(Residual, {"model": nn.DataParallel(saved).state_dict(), "epoch": 3})
    assert "'bn'" in notice
    assert_same_results(module, saved)


def test_a_module_that_was_put_in_a_quant_wrapper(loaded):
    def build():
        return nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.Linear(4, 3))

    saved = quantization.QuantWrapper(build()).eval()
    saved.qconfig = quantization.get_default_qconfig("x86")
    (saved := quantization.prepare(saved))(X)
    saved = quantization.convert(saved)
    assert_same_results(loaded(build, saved.state_dict())[0], saved)
    # A plain dict has lost the version metadata, without which PyTorch raises a KeyError.
    assert_same_results(loaded(build, dict(saved.state_dict()))[0], saved)


def test_a_function_may_prepare_the_module_itself_and_a_class_is_not_guessed_at(loaded):
    usual = quantization.get_default_qat_qconfig("qnnpack", 0)
    qconfig = usual._replace(weight=usual.weight.with_args(quant_min=-127, quant_max=127))
    saved = trained(qconfig)
    with pytest.raises(ModelError, match=r"Residual is a float one.*Name a function with --module"):
        loaded(Residual, saved.state_dict())
    assert_same_results(loaded(lambda: trained(qconfig), saved.state_dict())[0], saved)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("layers", [None, {nn.LSTM}, {"head"}])
def test_dynamic_quantization_loads_without_trusting_the_file(layers, dtype, loaded):
    saved = quantization.quantize_dynamic(Recurrent(), layers, dtype)
    assert_same_results(loaded(Recurrent, saved.state_dict())[0], saved)


def test_a_packed_layer_that_the_module_lacks_is_an_error(loaded):
    saved = quantization.quantize_dynamic(Recurrent(layers=3)).state_dict()
    with pytest.raises(ModelError, match=r"lstm\._all_weight_values\.2\.param"):
        loaded(lambda: quantization.quantize_dynamic(Recurrent()), saved)
    with pytest.raises(ModelError, match=r"lstm\._all_weight_values\.2\.param"):
        loaded(Recurrent, saved)


def test_another_script_object_stays_a_stub(tmp_path):
    torch.save({"conv": nn.quantized.Conv2d(1, 1, 1)._packed_params}, tmp_path / "net.pth")
    assert contains_stub(load_weights_only(tmp_path / "net.pth"))


def test_a_prepared_convolution_with_its_batch_norm_and_relu_runs_in_integers(loaded):
    saved = trained(quantization.get_default_qat_qconfig("x86"))
    source = load_model(loaded(Residual, saved.state_dict())[0], X[:1], ModelOptions())
    layers = fuse_qdq(normalize(source.proto, ModelOptions())).float_layers
    assert {"Conv", "Div", "BatchNormalization", "Relu"}.isdisjoint(x.operator for x in layers)


def test_dynamic_quantization_leaves_the_stubs_alone(loaded):
    saved = quantization.quantize_dynamic(Residual().eval(), {nn.Linear})
    module, _ = loaded(Residual, saved.state_dict())
    assert type(module.dequant) is quantization.DeQuantStub
    assert_same_results(module, saved)


@pytest.mark.parametrize("fused", [[], ["conv", "bn"], ["conv", "bn", "relu"]])
@pytest.mark.parametrize("usual", [False, True])
def test_a_calibrated_module_is_converted(usual, fused, loaded):
    def build():
        module = Residual().eval()
        module.head.append(nn.Sigmoid())
        return module

    saved = quantization.fuse_modules(build(), fused) if fused else build()
    saved.qconfig = quantization.get_default_qconfig() if usual else quantization.default_qconfig
    saved = quantization.prepare(saved)
    with pytest.raises(ModelError, match="never calibrated"):
        convert_calibrated(loaded(build, saved.state_dict())[0])
    saved(X)
    module, notices = loaded(build, saved.state_dict())
    assert "doesn't record their qconfig" in notices[-1]
    assert_same_results(convert_calibrated(module)[0], quantization.convert(saved))
