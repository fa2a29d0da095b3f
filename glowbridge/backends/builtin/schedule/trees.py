"""Schedules the kernel of `trees.hpp`, with all its tables in one constant."""

import numpy as np

from glowbridge.backends.builtin.ir.builder import constant
from glowbridge.backends.builtin.ir.calls import Aggregate, Call, Descriptor
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.primitives import Trees
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.tree_branches import branches_for, is_vote
from glowbridge.bundle.plan import Tradeoff

_ABSENT = -1
# These are the values of the kernel's enumerations.
_AGGREGATES = {"SUM": 0, "AVERAGE": 0, "MIN": 1, "MAX": 2}
_TRANSFORMS = {"NONE": 0, "SOFTMAX": 1, "LOGISTIC": 2}
_ONE_SCORE = {None: 0, "margin": 1, "probability": 2}
# Compared with tables, branches take about this many more bytes and fewer cycles for a split.
_EXTRA_BYTES, _SAVED_CYCLES = 6, 8


def schedule_trees(primitive: Trees, context: Context) -> Call:
    tables, x, scores = primitive.tables, primitive.x, primitive.scores
    has_fpu = context.target.float_abi != "soft"
    tradeoff = Tradeoff(
        kind="tree code",
        layers=primitive.layers,
        extra_bytes=_EXTRA_BYTES * len(tables.thresholds),
        saved_cycles=_SAVED_CYCLES * tables.longest_walk * int(x.shape[0]),
    )
    is_allowed = has_fpu and tradeoff.key not in context.given_up
    branches = branches_for(primitive) if is_allowed and _wants_code(primitive, context) else None
    packed, offsets = bytearray(), []
    for whole in tables.arrays():
        is_in_code = branches and whole is not tables.labels and whole is not tables.base
        array = whole[:0] if is_in_code else whole
        packed += bytes(-len(packed) % array.itemsize)
        offsets.append(len(packed) if array.size else _ABSENT)
        packed += array.tobytes()
    members = (
        *(x.shape[0], x.strides[0], len(tables.roots), scores.shape[1], tables.first_leaf_link),
        _AGGREGATES[primitive.aggregate],
        _TRANSFORMS[primitive.transform],
        _ONE_SCORE[primitive.one_score],
        tuple(offsets),
    )
    data = constant(np.frombuffer(packed, np.uint8)) if packed else None
    types = tuple(C_TYPES[array.dtype] for array in (tables.roots, tables.features, tables.links))
    sums = branches or Aggregate("WalkTables", (*types, has_fpu))
    operands = Descriptor("TreesShape", members), sums, x, data, scores, primitive.label
    spent = tradeoff if branches else None
    return Call("tree_ensemble", operands, (has_fpu,), result=scores, tradeoff=spent)


def _wants_code(primitive: Trees, context: Context) -> bool:
    """A microcontroller favours size by default, but branches are worth it if leaves are short."""
    is_regressor = primitive.label is None and not primitive.tables.first_weights.size
    has_short_leaves = is_regressor or is_vote(primitive.tables)
    return context.for_speed or (context.target.optimize == "size" and has_short_leaves)
