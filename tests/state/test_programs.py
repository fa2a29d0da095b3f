"""A `.pt2` that was saved after `run_decompositions()` keeps the state of its recurrent layers."""

import numpy as np
import pytest
import torch
from support.graphs import assert_close, noise, run_network
from torch import nn

from glowbridge.core.errors import ModelError
from glowbridge.core.progress import silent
from glowbridge.options import ModelOptions
from glowbridge.pipeline.model_loader import load_and_normalize


class Around(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.layer(x.relu())[0])


def read(module, examples, folder, **options):
    program = torch.export.export(module.eval(), examples).run_decompositions()
    torch.export.save(program, folder / "net.pt2")
    return load_and_normalize(folder / "net.pt2", None, ModelOptions(**options), silent).network


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (lambda: nn.LSTM(4, 3, num_layers=2, batch_first=True), (1, 1, 4), 1),
        (lambda: nn.LSTM(4, 3, batch_first=True), (1, 2, 4), 1),
        (lambda: nn.GRU(4, 3, bias=False), (2, 2, 4), 0),
        (lambda: nn.RNN(4, 3), (1, 1, 4), 0),
    ],
)
def test_steps_equal_one_long_run(layer, shape, axis, tmp_path):
    torch.manual_seed(0)
    module = Around(layer())
    network = read(module, (torch.zeros(shape),), tmp_path)
    steps, state, results = [noise(*shape, seed=seed) for seed in range(3)], {}, []
    for x in steps:
        outputs = run_network(network, {"x": x, **state})
        state = {pair.input: outputs[pair.output] for pair in network.states}
        results.append(outputs["output"])
    expected = module(torch.from_numpy(np.concatenate(steps, axis))).detach().numpy()
    assert_close({"y": np.concatenate(results, axis)}, {"y": expected})
    assert network.stream_axes == {"x": axis, "output": axis}


def test_state_that_a_cell_passes_is_paired(tmp_path):
    hx = (torch.zeros(1, 3), torch.zeros(1, 3))
    network = read(nn.LSTMCell(4, 3), (torch.zeros(1, 4), hx), tmp_path)
    assert {s.input: s.output for s in network.states} == {"hx_0": "output_0", "hx_1": "output_1"}


def test_a_layer_that_cannot_be_put_back_is_refused(tmp_path):
    class Computed(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.r = nn.Parameter(torch.rand(9, 4)), nn.Parameter(torch.rand(9, 3))

        def forward(self, x):
            start, weights = torch.zeros(1, 1, 3), [self.w.tanh(), self.r.tanh()]
            return torch.gru(x, start, weights, False, 1, 0.0, False, False, False)[0]

    with pytest.raises(ModelError, match=r"run_decompositions.*--no-state"):
        read(Computed(), (torch.zeros(2, 1, 4),), tmp_path)
    assert not read(Computed(), (torch.zeros(2, 1, 4),), tmp_path, no_state=True).states
