"""Programs that hold the `quantized_decomposed` operators, as `convert_pt2e` writes them."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from support.graphs import noise, run
from torch import nn

from glowbridge import pipeline
from glowbridge.core.errors import ModelError
from glowbridge.frontend import load_model
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions, parse_build_options
from glowbridge.quantize import fuse_qdq

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.from_numpy(noise(1, 2, 6, 6))
ops = torch.ops.quantized_decomposed


def rounded(x, *parameters):
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *parameters), *parameters)


class Converted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Buffer(torch.from_numpy(noise(3, 6) * 30).to(torch.int8))
        self.scales, self.zeros = nn.Buffer(torch.rand(3) / 99), nn.Buffer(torch.zeros(3).long())

    def forward(self, x):
        per_row = self.scales, self.zeros, 0, -127, 127, torch.int8
        weight = ops.dequantize_per_channel(self.weight, *per_row)
        static = nn.functional.linear(rounded(x, 0.02, 3, -128, 127, torch.int8), weight)
        results = [rounded(static, 0.01, 60, 0, 127, torch.uint8)]  # It has only 7 bits.
        results += [rounded(x, 2**-12, 0, -32768, 32767, torch.int16)]
        for choose in (ops.choose_qparams, ops.choose_qparams_symmetric):
            chosen = choose.tensor(x, -128, 127, 2**-12, torch.int8)
            results += [nn.functional.linear(rounded(x, *chosen, -128, 127, torch.int8), weight)]
        return results


def test_an_archive_opens_untrusted_and_runs_in_integers(tmp_path):
    torch.manual_seed(0)
    torch.export.save(torch.export.export(module := Converted(), (X,)), tmp_path / "net.pt2")
    source = load_model(tmp_path / "net.pt2", None, ModelOptions())
    for x in (X, X * 20, X.abs() / 99, X * 0):
        for ours, theirs in zip(
            run(source.proto, {"x": x.numpy()}).values(), module(x), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    graph = fuse_qdq(normalize(source.proto, ModelOptions())).model.graph
    products = [(x.op_type, bool(x.domain)) for x in graph if x.op_type.startswith("MatMul")]
    assert sorted(products) == [("MatMul", True), *[("MatMulInteger", False)] * 2]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["static", "trained", "dynamic"])
def test_a_module_from_torchao(form, tmp_path):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    xnnpack = pytest.importorskip("torchao.testing.pt2e._xnnpack_quantizer")
    is_qat = form == "trained"
    config = xnnpack.get_symmetric_quantization_config(True, is_qat, form == "dynamic")
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)
    exported = torch.export.export(nn.Sequential(*layers).train(is_qat), (X,)).module()
    prepare = pt2e.prepare_qat_pt2e if is_qat else pt2e.prepare_pt2e
    (module := prepare(exported, xnnpack.XNNPACKQuantizer().set_global(config)))(X)
    with pytest.raises(ModelError, match="Call `convert_pt2e` first"):
        load_model(module, X, ModelOptions())
    module, flags = pt2e.convert_pt2e(module), parse_build_options(name="net", target="host")
    made = pipeline.compile_model(module, X, tmp_path / "out", ModelOptions(), flags)
    assert made.verification.status == "passed"
    assert "Gemm" not in [layer.operator for layer in made.manifest.float_layers]
