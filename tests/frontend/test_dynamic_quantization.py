"""Modules from `quantize_dynamic`, against PyTorch's own quantized layers."""

import numpy as np
import onnx
import pytest
import torch
from support.graphs import noise, run
from torch import nn
from torch.ao import quantization

from glowbridge import pipeline
from glowbridge.frontend import load_model
from glowbridge.frontend.pytorch import dynamic_quantization
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions, parse_build_options
from glowbridge.quantize import fuse_qdq

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.from_numpy(noise(1, 5, 6))
TOKENS = torch.tensor([[3, 0, 8, 8]])


class Linears(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.rows, self.half_size = (nn.Linear(6, 4, bias=n != 1) for n in range(3))
        self.fused = torch.ao.nn.intrinsic.LinearReLU(nn.Linear(6, 4), nn.ReLU())
        self.table = nn.Embedding(9, 4)

    def forward(self, x, tokens):
        return self.plain(x), self.rows(x[0]), self.half_size(x), self.fused(x), self.table(tokens)


def test_linear_layers_round_as_pytorch_does_and_sum_in_integers():
    torch.manual_seed(0)
    configs = {
        "plain": quantization.default_dynamic_qconfig,
        "fused": quantization.default_dynamic_qconfig,
        "rows": quantization.per_channel_dynamic_qconfig,
        "half_size": quantization.float16_dynamic_qconfig,
        "table": quantization.float_qparams_weight_only_qconfig,
    }
    module = quantization.quantize_dynamic(Linears(), configs)
    source = load_model(module, (X, TOKENS), ModelOptions())
    assert not source.notices and isinstance(module.plain, nn.quantized.dynamic.Linear)
    for x in (X, X * 300, X.abs(), -X.abs(), X * 1e-4, X * 0):
        actual = run(source.proto, {"x": x.numpy(), "tokens": TOKENS.numpy()}).values()
        for ours, theirs in zip(actual, module(x, TOKENS), strict=True):
            expected = theirs.numpy(force=True)
            np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5 * abs(expected).max())
    fused = fuse_qdq(normalize(source.proto, ModelOptions()))
    assert [node.op_type for node in fused.model.graph].count("MatMulInteger") == 3
    assert "ReduceMin" not in [layer.operator for layer in fused.float_layers]


class Tagger(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.lstm = nn.LSTM(6, width, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(2 * width, width, batch_first=True), nn.Linear(width, 4)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0])


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(6, 8), nn.GRUCell(8, 8)
        self.rnn = nn.RNNCell(8, 8, nonlinearity="relu")

    def forward(self, x):
        return self.rnn(self.gru(self.lstm(x[0])[0]))


def compiled(module, folder, **options):
    flags = parse_build_options(name="net", target="host")
    return pipeline.compile_model(module, X, folder / "out", ModelOptions(**options), flags)


def test_recurrent_layers_are_near_pytorchs_and_have_no_float_weights():
    torch.manual_seed(0)
    module = quantization.quantize_dynamic(nn.Sequential(nn.GRU(6, 16, bidirectional=True)))
    source = load_model(module, X, ModelOptions())
    actual, expected = run(source.proto, {"input": X.numpy()})["output_0"], module(X)[0].numpy()
    np.testing.assert_allclose(actual, expected, atol=0.03)
    np.testing.assert_equal(source.run_rounded({"input": X.numpy()}, False)["output_0"], expected)
    matrices = [x for x in source.proto.graph.initializer if x.dims[1:] in ([6], [16])]
    assert [x.data_type for x in matrices] == [onnx.TensorProto.INT8] * 4


@pytest.mark.slow
def test_recurrent_layers_keep_their_bytes_and_are_compared_with_pytorchs(tmp_path):
    torch.manual_seed(0)
    module = Tagger()
    made = compiled(quantization.quantize_dynamic(module), tmp_path)
    assert made.verification.status == "passed"
    [check] = [check for check in made.verification.checks if check.reference == "PyTorch"]
    assert 0 < check.outputs[0].error < 0.05
    assert dynamic_quantization.RECURRENT_NOTICE in made.manifest.notices
    assert made.manifest.memory.constant < 1.3 * sum(x.numel() for x in module.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("kind", [Cells, Tagger])
def test_other_recurrent_layers_and_types(kind, dtype, tmp_path):
    torch.manual_seed(0)
    made = compiled(quantization.quantize_dynamic(kind(), dtype=dtype), tmp_path)
    assert made.verification.status == "passed"


@pytest.mark.slow
def test_a_model_that_amplifies_the_rounding_still_passes(tmp_path):
    torch.manual_seed(0)
    module = Tagger()
    for weight in module.parameters():
        weight.data *= 6
    assert compiled(quantization.quantize_dynamic(module), tmp_path).verification.status == "passed"


@pytest.mark.slow
def test_a_wrong_float_layer_fails_against_pytorchs(tmp_path, monkeypatch):
    monkeypatch.setitem(
        dynamic_quantization._RECURRENT, nn.quantized.dynamic.RNNCell, (nn.RNNCell, ())
    )
    verification = compiled(quantization.quantize_dynamic(Cells()), tmp_path).verification
    assert verification.status == "failed" and "against PyTorch: on most" in verification.reason


@pytest.mark.slow
def test_dynamic_layers_beside_static_ones(tmp_path):
    static = quantization.QuantWrapper(nn.Conv1d(5, 5, 1)).eval()
    static.qconfig = quantization.default_qconfig
    (static := quantization.prepare(static))(X)
    dynamic = quantization.quantize_dynamic(Tagger(8))
    made = compiled(nn.Sequential(quantization.convert(static), dynamic), tmp_path)
    assert made.verification.status == "passed"
