"""Schedules the kernel of `trees.hpp`, with all its tables in one constant."""

import numpy as np

from glowbridge.backends.builtin.ir.builder import constant
from glowbridge.backends.builtin.ir.calls import Call, Descriptor
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.primitives import Trees
from glowbridge.backends.builtin.schedule.context import Context

_ABSENT = -1
# These are the values of the kernel's enumerations.
_AGGREGATES = {"SUM": 0, "AVERAGE": 0, "MIN": 1, "MAX": 2}
_TRANSFORMS = {"NONE": 0, "SOFTMAX": 1, "LOGISTIC": 2}
_ONE_SCORE = {None: 0, "margin": 1, "probability": 2}


def schedule_trees(primitive: Trees, context: Context) -> Call:
    tables, x, scores = primitive.tables, primitive.x, primitive.scores
    packed, offsets = bytearray(), []
    for array in tables.arrays():
        packed += bytes(-len(packed) % array.itemsize)
        offsets.append(len(packed) if array.size else _ABSENT)
        packed += array.tobytes()
    members = (
        *(x.shape[0], x.strides[0], len(tables.roots), scores.shape[1], tables.leaf_links),
        _AGGREGATES[primitive.aggregate],
        _TRANSFORMS[primitive.transform],
        _ONE_SCORE[primitive.one_score],
        tuple(offsets),
    )
    data = constant(np.frombuffer(packed, np.uint8))
    operands = Descriptor("TreesShape", members), x, data, scores, primitive.label
    types = (C_TYPES[array.dtype] for array in (tables.roots, tables.features, tables.left))
    has_fpu = context.target.float_abi != "soft"
    return Call("tree_ensemble", operands, (*types, has_fpu), result=scores)
