"""Writes a small forest as branches in C++, which is about three times as fast as its tables."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from glowbridge.backends.builtin.ir.calls import Functor
from glowbridge.backends.builtin.ir.cpp import literal
from glowbridge.backends.builtin.ir.primitives import Trees
from glowbridge.backends.builtin.ir.tree_tables import TreeTables, float32_of
from glowbridge.backends.builtin.ir.views import FLOAT

# Beyond these, the code would compile slowly, and the sums would not fit the registers.
_MOST_STATEMENTS, _MOST_TARGETS = 8192, 24


def branches_for(primitive: Trees) -> Functor | None:
    """Returns a functor that sums the weights for one row, if the forest suits that form."""
    tables, targets = primitive.tables, range(primitive.scores.shape[1])
    if (
        (primitive.x.dtype, primitive.scores.dtype) != (FLOAT, FLOAT)
        or primitive.aggregate in ("MIN", "MAX")
        or len(targets) > _MOST_TARGETS
        or len(tables.thresholds) + len(tables.weights) > _MOST_STATEMENTS
    ):
        return None
    body = [f"float sum{target} = 0;" for target in targets]
    # Most leaves of a random forest have one weight. As a literal, each would load it again.
    [(common, _)] = Counter(tables.weights.tolist()).most_common(1)
    body += [f"const volatile float stored = {literal(common, FLOAT)};"]
    body += ["[[maybe_unused]] const float common = stored;"]
    for tree in range(len(tables.roots)):
        body += _tree(tables, tree, common)
    body += (f"scores[{target}] = sum{target};" for target in targets)
    parameters = "const TreesShape&, const uint8_t*, const float* x, float* scores"
    head = f"  GB_COMPACT void operator()({parameters}) const {{"
    return Functor("Forest", "\n".join([head, *(f"    {line}" for line in body), "  }"]))


def _tree(tables: TreeTables, tree: int, common: float) -> Iterator[str]:
    """Splits can share a child, so they jump to labels and are not nested."""
    first, end = map(int, (*tables.roots[tree : tree + 2], len(tables.thresholds))[:2])
    leaves: set[int] = set()

    def label(split: int, link: int) -> str:
        if link < tables.first_leaf_link:
            return f"split{split + link}"
        leaves.add(link - tables.first_leaf_link)
        return f"leaf{tree}_{link - tables.first_leaf_link}"

    for split in range(first, end):
        left, right = (label(split, int(link)) for link in tables.links[2 * split :][:2])
        start = "" if split == first else f"split{split}: "
        yield f"{start}if ({_goes_left(tables, split)}) goto {left}; else goto {right};"
    for link in sorted(leaves):
        leaf = link + (int(tables.first_leaves[tree]) if tables.first_leaves.size else 0)
        span = tables.first_weights[leaf : leaf + 2].tolist() or [leaf, leaf + 1]
        terms = ((tables.targets[i], tables.weights[i]) for i in range(*span))
        sums = "".join(
            f"sum{target} += {'common' if x == common else literal(x, FLOAT)}; "
            for target, x in terms
            if x
        )
        yield f"leaf{tree}_{link}: {sums}goto end{tree};"
    yield f"end{tree}:;"


def _goes_left(tables: TreeTables, split: int) -> str:
    """Of `x < first` and the equal `x <= previous`, this takes the one with the rounder number.

    For a threshold of zero, that is never a denormal, which a CPU may be set to flush.
    """
    key, x = int(tables.thresholds[split]), f"x[{tables.features[split]}]"
    first = np.float32(float32_of(key))
    is_strict = first.view(np.uint32) % 2 == 0
    limit = literal(float(first) if is_strict else float32_of(key - 1), FLOAT)
    if tables.missing_left.size and tables.missing_left[split // 8] >> split % 8 & 1:
        return f"!({x} {'>=' if is_strict else '>'} {limit})"
    return f"{x} {'<' if is_strict else '<='} {limit}"
