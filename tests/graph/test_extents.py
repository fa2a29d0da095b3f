"""Arithmetic on run-time lengths, compared with the same arithmetic on Python's integers."""

import copy
import itertools
import operator
import random

import onnx_ir as ir

from glowbridge.graph.lengths import Extent, Length, lowest, maximum, minimum, size_at
from glowbridge.graph.network import shape_of, to_ir_shape

SEQ, PAST = Length("seq", 1, 9), Length("past", 0, 4)
OPERATIONS = [(x, x) for x in (operator.add, operator.sub, operator.mul)]
OPERATIONS += [(minimum, min), (maximum, max)]


def test_random_expressions_keep_their_values_within_their_bounds():
    rng = random.Random(0)
    points = list(itertools.product(range(1, 10), range(5)))
    leaves = [(SEQ.extent, [s for s, _ in points]), (PAST.extent, [p for _, p in points])]
    leaves += [(n, [n] * len(points)) for n in (1, 2, 5)]
    for _ in range(20):
        size, values = rng.choice(leaves[:2])
        for _ in range(3):
            other, others = rng.choice(leaves)
            divisions = [(x, x) for x in (operator.floordiv, operator.mod) if min(others) > 0]
            symbolic, plain = rng.choice(OPERATIONS + divisions)
            size, values = symbolic(size, other), list(map(plain, values, others))
        assert [size_at(size, {"seq": s, "past": p}) for s, p in points] == values
        assert lowest(size) <= min(values) and max(values) <= int(size)


def test_an_extent_equals_only_the_same_expression():
    seq = SEQ.extent
    assert seq * 12 // 4 == 3 * seq and seq != 9 and seq != Length("seq", 1, 8).extent
    assert not isinstance(seq - seq, Extent) and minimum(seq, 100) == seq


def test_a_shape_keeps_its_extents():
    shape = (1, (SEQ.extent + 1) // 2, 3)
    assert shape_of(ir.Value(shape=to_ir_shape(shape))) == shape == copy.deepcopy(shape)
