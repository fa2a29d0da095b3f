"""Turns a forest into the tables that `cpp/kernels/trees.hpp` walks.

Every branch mode becomes splits of one kind, which send a feature to the right if its key is at
least a threshold. A float's key is its position among all floats in order, from 0 for minus
infinity. So the test needs only integers, and decides exactly as the model does.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from glowbridge.backends.builtin.ir.views import FLOAT, DType
from glowbridge.core.arrays import Array
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.trees import Branch, Forest, Leaf

_SHARED_LEAVES = 64  # With no more different leaves than this, all trees share one list of them.


@dataclass(frozen=True, eq=False)
class TreeTables:
    """The arrays that `TreesShape` describes, in its order. An empty one is not needed."""

    labels: Array
    thresholds: Array
    weights: Array
    base: Array
    roots: Array
    first_leaves: Array
    first_weights: Array
    features: Array
    targets: Array
    links: Array
    missing_left: Array
    first_leaf_link: int
    longest_walk: int  # the most tests for one row

    def arrays(self) -> list[Array]:
        members = (getattr(self, field.name) for field in fields(self))
        return [member for member in members if isinstance(member, np.ndarray)]


class _Split(NamedTuple):
    """A test. A child is the position of a split, or the complement (`~`) of a leaf's."""

    feature: int
    threshold: int
    left: int
    right: int
    is_missing_left: bool
    size: int  # the splits in its subtree
    depth: int


def tree_tables(forest: Forest, inputs: DType, scores: DType, labels: Sequence[int]) -> TreeTables:
    """Lays out a forest whose features have the float type `inputs`."""
    made = _Splitter(forest, inputs)
    trees = [made.tree(root) for root in forest.roots]
    is_shared = len(made.leaves) <= _SHARED_LEAVES
    everything = range(len(made.leaves))
    own = [everything if is_shared else _leaves_of(tree) for tree in trees]
    links, first_leaf_link = _links(trees, own)
    listed = list(made.leaves)
    leaves = listed if is_shared else [listed[leaf] for used in own for leaf in used]
    has_one_weight = all(len(leaf) == 1 for leaf in leaves)
    splits = [split for tree in trees for split in tree.values()]
    missing_left = [split.is_missing_left for split in splits]
    roots, first_leaves, first_weights = _narrowest(
        _starts(trees)[:-1], [] if is_shared else _starts(own)[:-1], _starts(leaves)
    )
    features, targets = _narrowest(
        [split.feature for split in splits], [target for leaf in leaves for target, _ in leaf]
    )
    return TreeTables(
        np.array([] if list(labels) == list(range(len(labels))) else labels, np.int64),
        np.array([split.threshold for split in splits], f"u{inputs.itemsize}"),
        np.array([weight for leaf in leaves for _, weight in leaf], scores),
        np.array(forest.base if any(forest.base) else [], scores),
        roots,
        first_leaves,
        first_weights[:0] if has_one_weight else first_weights,
        features,
        targets,
        links,
        np.packbits(np.array(missing_left if any(missing_left) else [], bool), bitorder="little"),
        first_leaf_link,
        sum(next(iter(tree.values())).depth for tree in trees),
    )


def _links(trees: list[dict[int, _Split]], leaves: list[Sequence[int]]) -> tuple[Array, int]:
    """Returns each split's left and right link, and the first link that stands for a leaf."""
    found: list[int] = []
    for tree, used in zip(trees, leaves, strict=True):
        places = {index: place for place, index in enumerate(tree)}
        numbers = {~leaf: ~number for number, leaf in enumerate(used)}
        for place, split in enumerate(tree.values()):
            found += (numbers[x] if x < 0 else places[x] - place for x in (split.left, split.right))
    first = max(0, *found) + 1
    return _narrowest([first + ~link if link < 0 else link for link in found])[0], first


def _infinity_bits(dtype: DType) -> int:
    return int(dtype.type(np.inf).view(f"u{dtype.itemsize}"))


def float32_bits_of(key: int) -> int:
    """Returns the bits of the float32 that has this key."""
    negative_zero = _infinity_bits(FLOAT)
    return (1 << 31) + negative_zero - key if key <= negative_zero else key - negative_zero - 1


def float32_of(key: int) -> float:
    return float(np.uint32(float32_bits_of(key)).view(np.float32))


def _leaves_of(tree: dict[int, _Split]) -> Sequence[int]:
    return sorted({~child for x in tree.values() for child in (x.left, x.right) if child < 0})


def _starts(parts: Sequence[Sequence[object] | dict[int, _Split]]) -> list[int]:
    return list(accumulate(map(len, parts), initial=0))


def _narrowest(*lists: list[int]) -> list[Array]:
    """Returns the lists as arrays of the narrowest unsigned type that holds them all."""
    dtype = np.min_scalar_type(max(max(numbers, default=0) for numbers in lists))
    return [np.array(numbers, dtype) for numbers in lists]


def _post_order(root: int, children: Callable[[int], Sequence[int]]) -> Iterator[int]:
    """Yields each node once, after its children. Trees can be too deep for recursion."""
    is_done = {root: False}
    path = [(root, iter(children(root)))]
    while path:
        if (child := next(path[-1][1], None)) is None:
            is_done[path[-1][0]] = True
            yield path.pop()[0]
        elif child not in is_done:
            is_done[child] = False
            path.append((child, iter(children(child))))
        elif not is_done[child]:
            raise Refusal("one of its trees has a cycle")


class _Splitter:
    """Rewrites branches as splits, and collects the different leaves."""

    def __init__(self, forest: Forest, dtype: DType) -> None:
        self._forest, self._dtype = forest, dtype
        self._splits: list[_Split] = []
        self.leaves: dict[Leaf, int] = {}

    def tree(self, root: int) -> dict[int, _Split]:
        """Returns a tree's splits, each before its children. The smaller subtree comes first."""
        nodes = self._forest.nodes
        made: dict[int, int] = {}

        def branches(index: int) -> Sequence[int]:
            node = nodes[index]
            return (node.if_true, node.if_false) if isinstance(node, Branch) else ()

        def larger_first(index: int) -> Sequence[int]:
            children = [x for x in (self._splits[index].left, self._splits[index].right) if x >= 0]
            return sorted(children, key=lambda child: -self._splits[child].size)

        for index in _post_order(root, branches):
            if isinstance(node := nodes[index], Branch):
                made[index] = self._branch(node, made[node.if_true], made[node.if_false])
            else:
                made[index] = self._leaf(node)
        top = made[root] if made[root] >= 0 else self._split(0, 0, *[made[root]] * 3)
        return {index: self._splits[index] for index in [*_post_order(top, larger_first)][::-1]}

    def _leaf(self, leaf: Leaf) -> int:
        aggregate = self._forest.aggregate
        if aggregate in ("SUM", "AVERAGE"):
            count = len(self._forest.roots) if aggregate == "AVERAGE" else 1
            leaf = tuple((target, x / count) for target, x in leaf if x) or ((0, 0.0),)
        return ~self.leaves.setdefault(leaf, len(self.leaves))

    def _branch(self, branch: Branch, true: int, false: int) -> int:
        if true == false:
            return true
        mode, feature = branch.mode.removeprefix("BRANCH_"), branch.feature
        missing = true if branch.is_missing_true or mode == "NEQ" else false
        if mode in ("GT", "GTE", "NEQ"):  # These are the opposites of LEQ, LT and EQ.
            true, false = false, true
        keys = [self._keys(x) for x in branch.values if not math.isnan(x)]
        if not keys:  # Only NEQ holds for a comparison with NaN.
            rest = true if mode in ("GT", "GTE") else false
            return self._split(feature, self._keys(math.inf)[1], rest, missing, missing)
        if mode in ("LEQ", "GT", "LT", "GTE"):
            return self._split(feature, keys[0][mode in ("LEQ", "GT")], true, false, missing)
        rest = false
        for start, end in sorted(keys, reverse=True):
            rest = self._split(feature, end, true, rest, missing)
            rest = self._split(feature, start, false, rest, missing)
        return rest

    def _keys(self, value: float) -> tuple[int, int]:
        """Returns the first key whose float is at least `value`, and the first that is above it."""
        with np.errstate(over="ignore"):
            nearest = self._dtype.type(value)
        bits = int(abs(nearest).view(f"u{self._dtype.itemsize}"))
        negative_zero = _infinity_bits(self._dtype)
        low = negative_zero - bits if nearest <= 0 else negative_zero + 1 + bits
        high = low + 1 + (bits == 0)  # Zero has two keys.
        return high if float(nearest) < value else low, low if float(nearest) > value else high

    def _split(self, feature: int, key: int, left: int, right: int, missing: int) -> int:
        """Adds a split, at which a NaN goes to the child `missing` or towards it."""
        below = [self._splits[child] for child in (left, right) if child >= 0]
        size, depth = sum(x.size for x in below), max((x.depth for x in below), default=0)
        is_left = missing == left != right
        self._splits.append(_Split(feature, key, left, right, is_left, size + 1, depth + 1))
        return len(self._splits) - 1
