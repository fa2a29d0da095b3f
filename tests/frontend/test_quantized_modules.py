"""Exporting modules that have been through `torch.ao.quantization`."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from support.graphs import noise, run
from torch import nn
from torch.ao import quantization

from glowbridge.core.errors import ModelError
from glowbridge.frontend import load_model
from glowbridge.frontend.pytorch.quantized import is_quantized
from glowbridge.options import ModelOptions

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.from_numpy(noise(20, 2, 6, 6))


def trained(version):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))
    module = quantization.QuantWrapper(layers)
    module.qconfig = quantization.get_default_qat_qconfig("x86", version)
    module = quantization.prepare_qat(module)
    module(X)
    return module


@pytest.mark.parametrize("form", ["prepared", "fused", "converted"])
def test_the_export_keeps_the_modules_scales(form):
    module = trained(version=int(form == "fused"))
    step = float(module.module[3].activation_post_process.scale)
    if form == "converted":
        module = quantization.convert(module.eval())
    frozen = copy.deepcopy(module).apply(quantization.disable_observer)
    source = load_model(module, X[:1] * 50, ModelOptions())
    assert "QuantizeLinear" in [node.op_type for node in source.proto.graph.node]
    assert not source.notices
    for x in X.split(1):
        [actual] = run(source.proto, {"X": x.numpy()}).values()
        np.testing.assert_allclose(actual, frozen(x).detach(), atol=1.01 * step)


def test_the_module_is_left_observing():
    module = trained(version=1)
    before = copy.deepcopy(module.state_dict())
    load_model(module, X[:1] * 50, ModelOptions())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training


class QuantizedProduct(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.net, self.factor = trained(version=0), factor
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, x):
        return self.net(x * self.factor(self, x))


def through_a_copy(module, x):
    kept = torch.zeros(1)
    kept[0] = x.max()
    return kept.tolist()[0]


@pytest.mark.parametrize(
    "factor",
    [
        lambda module, x: 1 if x.sum() > 0 else -1,
        lambda module, x: module.net(x).max().item(),
        lambda module, x: float(np.max(x.numpy())),
        through_a_copy,
    ],
)
def test_a_value_that_tracing_would_fix_is_refused(factor):
    with pytest.raises(ModelError, match=r"line \d+ of test_quantized_modules.py makes a Python"):
        load_model(QuantizedProduct(factor), X[:1], ModelOptions())


def test_shapes_and_settings_may_be_python_values():
    module = QuantizedProduct(lambda module, x: float(module.gain) if x.shape[1] == 2 else 1)
    source = load_model(module, X[:1], ModelOptions())
    [actual] = run(source.proto, {"x": X[1:2].numpy()}).values()
    step = float(module.net.module[3].activation_post_process.scale)
    frozen = module.apply(quantization.disable_observer)
    np.testing.assert_allclose(actual, frozen(X[1:2]).detach(), atol=1.01 * step)


def test_a_module_that_was_never_calibrated_is_refused():
    module = quantization.QuantWrapper(nn.Linear(6, 3))
    module.qconfig = quantization.get_default_qconfig("x86")
    with pytest.raises(ModelError, match="never calibrated"):
        load_model(quantization.prepare(module), X[0, 0], ModelOptions())


def test_dynamic_quantization_in_torchscript_is_refused_with_a_way_out(capfd):
    module = torch.jit.script(quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 3))))
    with pytest.raises(ModelError, match=r"quantized::linear_dynamic.*state_dict with --module"):
        load_model(module, X[0, 0], ModelOptions())
    assert not capfd.readouterr().out


def test_a_module_that_is_only_ready_for_quantizing_is_a_float_one():
    assert not is_quantized(nn.Sequential(quantization.QuantStub(), nn.quantized.FloatFunctional()))


def test_quantize_is_suggested_only_for_a_quantized_layer_that_the_exporter_lacks():
    class RunningMaximum(nn.Module):
        def forward(self, x):
            return x.cummax(0).values

    def prepared(*layers):
        module = quantization.QuantWrapper(nn.Sequential(nn.Linear(6, 3), *layers))
        module.qconfig = quantization.get_default_qconfig("x86")
        (module := quantization.prepare(module))(X[0, 0])
        return module

    with pytest.raises(ModelError, match=r"quantized::elu\. Compile the float module with"):
        load_model(prepared(nn.ELU()), X[0, 0], ModelOptions())
    with pytest.raises(ModelError, match="cummax") as caught:
        load_model(nn.Sequential(prepared(), RunningMaximum()), X[0, 0], ModelOptions())
    assert "--quantize" not in str(caught.value)


def test_a_calibrated_module_with_unfused_batch_norms_is_exported_as_converted():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.BatchNorm2d(2, eps=0.1), nn.BatchNorm2d(2), nn.ReLU())
    x = torch.randn(1, 2, 4, 4)
    layers(3 * x + 1)  # This gives the batch norms statistics of their own.
    module = quantization.QuantWrapper(quantization.fuse_modules(layers.eval(), ["1", "2"]))
    module.qconfig = quantization.get_default_qconfig("x86")
    (module := quantization.prepare(module.eval()))(x)
    source = load_model(module, x, ModelOptions())
    session = onnxruntime.InferenceSession(source.proto.SerializeToString())
    [actual] = session.run(None, {source.proto.graph.input[0].name: x.numpy()})
    converted = quantization.convert(module)
    np.testing.assert_allclose(actual, converted(x), atol=1.01 * float(converted.module[1].scale))
