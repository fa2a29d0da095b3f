"""A layer that fixes an open batch size is named, with the flags that fit it."""

import shlex

import pytest
from support.graphs import noise, normalize_checked, parse

from glowbridge.core.errors import BlockedError
from glowbridge.normalize import normalize
from glowbridge.options import parse_model_options


def flattening(target, batch="batch", rows=6):
    text = f"""g (float[{batch}, 2, 3] x) => (float[] y) {{
        flat = Reshape(x, target)
        y = MatMul(flat, w)
    }}"""
    return parse(text, target=target, w=noise(rows, 5))


def with_fixed_state():
    text = """g (float[batch, 5, 3] x) => (float[] y) {
        steps = Transpose<perm = [1, 0, 2]>(x)
        y = RNN<hidden_size = 4>(steps, W, R, "", "", start)
    }"""
    return parse(text, W=noise(1, 4, 3), R=noise(1, 4, 4), start=noise(1, 8, 4))


@pytest.mark.parametrize(
    ("model", "flags", "layer", "remedy"),
    [
        (flattening([1, -1]), {"dim": "batch=4"}, "'flat' (Reshape)", "--dim batch=1"),
        (flattening([8, 6]), {"dim": "batch=4"}, "'flat' (Reshape)", "--dim batch=8"),
        (flattening([8, -1]), {"dim": "batch=4"}, "'flat' (Reshape)", "--dim batch=8"),
        (flattening([8, 6]), {}, "'flat' (Reshape)", "--dim batch=8"),
        (flattening([8, 6], "?"), {}, "'flat' (Reshape)", "--shape x=8x2x3"),
        (flattening([1, 6]), {"shape": "x=4x2x3"}, "'flat' (Reshape)", "--shape x=1x2x3"),
        (with_fixed_state(), {"dim": "batch=4"}, "'y' (RNN)", "--dim batch=8"),
    ],
)
def test_a_fixed_batch_size_is_explained_with_a_flag_that_works(model, flags, layer, remedy):
    with pytest.raises(BlockedError) as caught:
        normalize(model, parse_model_options(**flags))
    [blocker] = caught.value.blockers
    assert blocker.subject == f"layer {layer}"
    assert "fixes the batch size" in blocker.cause
    assert f"Pass {remedy}," in blocker.remedy
    flag, value = shlex.split(remedy)
    normalize_checked(model, **vars(parse_model_options(**{flag.removeprefix("--"): value})))


def test_a_misfit_that_no_batch_size_mends_is_not_put_down_to_it():
    with pytest.raises(BlockedError, match=r"layer 'y' \(MatMul\): it can't take operands"):
        normalize(flattening([-1, 6], rows=7), parse_model_options(dim="batch=4"))


def test_samples_that_are_run_together_get_a_notice():
    text = "g (float[batch, 2, 3] x) => (float[] y) { y = Reshape(x, target) }"
    [notice] = normalize_checked(parse(text, target=[1, -1]), dims={"batch": 4}).notices
    assert "'y' (Reshape) fixes the batch size at 1" in notice
    assert "--dim batch=1" in notice
    assert not normalize_checked(parse(text, target=[0, -1]), dims={"batch": 4}).notices
