"""The export by tracing, against the module itself at other lengths than the traced one."""

import numpy as np
import pytest
import torch

from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.tracing import from_traced
from glowbridge.graph.onnx_runtime.session import Session


class Sizes(torch.nn.Module):
    def forward(self, x):
        half = x[..., : x.shape[-1] // 2].repeat_interleave(2, dim=-1)
        # This is 2 rows at the traced length and at the longest, but 1 at the shortest.
        head = torch.stack([half, x], dim=-1).flatten(-2)[:2]
        return {"y": head * head.shape[0] + x.shape[0]}


class Branching(torch.nn.Module):
    def forward(self, x):
        return {"y": x if x.sum() > 0 else -x}


def rows(count):
    return {"x": torch.arange(count * 4.0).reshape(count, 4)}


def test_only_sizes_that_never_change_become_constants():
    axes = {"x": {0: "rows"}}
    plain = from_traced(Sizes(), rows(3), axes)
    source = from_traced(Sizes(), rows(3), axes, [rows(1), rows(9)])
    assert len(source.proto.graph.node) < len(plain.proto.graph.node)
    for count in (1, 2, 5, 9):
        arrays = {"x": rows(count)["x"].numpy()}
        np.testing.assert_equal(Session(source.proto).run(arrays), source.run_original(arrays))


def test_a_branch_on_data_is_refused():
    with pytest.raises(ModelError, match=r"line \d+ of test_tracing.py makes a Python value"):
        from_traced(Branching(), rows(3))
