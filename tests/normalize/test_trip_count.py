"""Loops without a bound, which a counter stops."""

import pytest
from support.graphs import normalize_checked, parse

from glowbridge.core.errors import BlockedError
from glowbridge.normalize import normalize, trip_count
from glowbridge.options import ModelOptions


def counting(condition):
    """As from tf2onnx, its bound is the largest int64, and it carries the end."""
    text = f"""g (float[3] x) => (float[] y, float[] trace) {{
        last, same, y, trace = Loop(most, yes, zero, seven, x) <body = step (
            int64 i, bool c, int64 n, int64 end, float[3] v
        ) => (bool go, int64 next, int64 end2, float[3] w, float[3] row) {{
            next = Add(n, two)
            end2 = Identity(end)
            w = Sin(v)
            row = Neg(w)
            {condition}
        }}>
    }}"""
    return parse(text, most=2**63 - 1, yes=True, zero=0, two=2, seven=7)


def test_a_counter_gives_the_trip_count():
    network = normalize_checked(counting("go = Less(next, end)"))
    assert network.model.graph.outputs[1].shape == (4, 3)
    assert "Loop" in [node.op_type for node in network.model.graph]


@pytest.mark.parametrize(
    "condition",
    [
        "go = Greater(next, zero)",
        "top = ReduceMax<keepdims = 0>(w)  k = Cast<to = 7>(top)  go = Less(next, k)",
    ],
    ids=["endless", "data"],
)
def test_other_conditions_are_refused(condition, monkeypatch):
    monkeypatch.setattr(trip_count, "MAX_COUNTED_TRIPS", 50)
    with pytest.raises(BlockedError, match="no counter alone stops it"):
        normalize(counting(condition), ModelOptions())
