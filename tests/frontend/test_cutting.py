"""`--input-tensor` and `--output-tensor` cut a model down to the part between them."""

import numpy as np
import pytest
import torch
from support.graphs import assert_close, noise, parse, run

import glowbridge
from glowbridge.core.errors import UsageError
from glowbridge.frontend import load_model
from glowbridge.options import parse_model_options
from glowbridge.pipeline import verify_existing_bundle

W = noise(4, 3)
WRAPPED = parse(
    """wrapped (float[N, 4] raw) => (float[N, 3] boxes) {
        scaled = Neg(raw)
        decoded = vendor.Decode(scaled)
        logits = MatMul(decoded, w)
        boxes = vendor.Suppress(logits)
    }""",
    w=W,
)


def load(model, **flags):
    return load_model(model, None, parse_model_options(**flags))


def names(values):
    return [value.name for value in values]


def test_unknown_operators_are_cut_off_and_cutting_again_changes_nothing():
    flags = {"input_tensor": "decoded", "output_tensor": "logits", "shape": "decoded=2x4"}
    source, x = load(WRAPPED, **flags), noise(2, 4)
    assert_close(run(source.proto, {"decoded": x}), {"logits": x @ W})
    assert len(WRAPPED.graph.node) == 4
    again = load(source.proto, **flags)
    assert (again.proto, again.notices) == (source.proto, ())


def test_a_cut_keeps_what_branches_and_other_results_need():
    model = parse(
        """forked (float[4] x, bool flag) => (float[2] y) {
            a, b = Split(x)
            y = If(flag) <
                then_branch = yes () => (float[2] p) { p = Add(a, b) },
                else_branch = no () => (float[2] q) { q = Neg(b) }
            >
        }"""
    )
    proto = load(model, input_tensor="a").proto
    assert names(proto.graph.input) == ["a", "x", "flag"]
    feeds = {"a": noise(2), "x": noise(4), "flag": np.array(True)}
    assert_close(run(proto, feeds), {"y": feeds["a"] + feeds["x"][2:]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"output_tensor": "logit"}, "no such tensor. The closest are 'logits'"),
        ({"input_tensor": "decoded"}, "can't be inferred. Add --shape decoded="),
        ({"input_tensor": "logits", "output_tensor": "scaled"}, "has no effect on 'scaled'"),
        ({"input_tensor": "boxes"}, "leaves no layers"),
    ],
)
def test_bad_cuts(flags, message):
    with pytest.raises(UsageError, match=message):
        load(WRAPPED, **flags)


def test_a_module_is_cut_at_its_layers_and_verified_again(tmp_path):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 3), torch.nn.Softmax(1))
    bundle = glowbridge.compile(
        module, output=tmp_path, shape="input=2x4", input_tensor="0", output_tensor="1"
    )
    x = noise(2, 5)
    assert_close(bundle.run({"0": x}), {"1": module[1](torch.from_numpy(x)).detach().numpy()})
    assert verify_existing_bundle(tmp_path).status == "passed"
