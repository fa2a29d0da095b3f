"""A minimum and a maximum of one tensor are found in one sweep."""

import numpy as np
import pytest
from support.backend import QUICK_FORMS, Net


@pytest.mark.parametrize("build", QUICK_FORMS)
def test_an_extreme_or_a_nan_is_found_at_every_place(build):
    net = Net()
    x = net.input(3, 359)
    names = [net.node(operator, x, keepdims=0) for operator in ("ReduceMin", "ReduceMax")]
    bundle = net.check(build)
    for place in (*range(64), *range(1010, 1077)):
        for value in (9, -np.inf, np.nan):
            data = net.feeds[x].copy()
            data.flat[place] = value
            outputs = bundle.run({x: data})
            np.testing.assert_equal([outputs[name] for name in names], [data.min(), data.max()])
    source = net.compile(build).extra_files["net.layers.inc"].decode()
    assert ("find_range" in source) == (build.optimize == "speed")
