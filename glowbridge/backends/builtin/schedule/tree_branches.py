"""Writes a small forest as branches in C++, which is about three times as fast as its tables."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.calls import Functor
from glowbridge.backends.builtin.ir.cpp import literal
from glowbridge.backends.builtin.ir.primitives import Trees
from glowbridge.backends.builtin.ir.tree_tables import TreeTables, float32_bits_of, float32_of
from glowbridge.backends.builtin.ir.views import FLOAT

# Beyond these, the code would compile slowly, and the sums would not fit the registers.
_MOST_STATEMENTS, _MOST_TARGETS = 8192, 24
_SIGN_BIT = 1 << 31


class _Sums(NamedTuple):
    """The code that adds up the leaves' weights."""

    before: list[str]
    add: Callable[[int, float], str]  # It takes a target and a weight.
    after: list[str]


def is_vote(tables: TreeTables) -> bool:
    """Returns whether each tree adds the same weight to at most one target."""
    return not tables.first_weights.size and len(set(tables.weights.tolist()) - {0}) == 1


def branches_for(primitive: Trees) -> Functor | None:
    """Returns a functor that sums the weights for one row, if the forest suits that form."""
    tables, targets = primitive.tables, primitive.scores.shape[1]
    if (
        (primitive.x.dtype, primitive.scores.dtype) != (FLOAT, FLOAT)
        or primitive.aggregate in ("MIN", "MAX")
        or targets > _MOST_TARGETS
        or len(tables.thresholds) + len(tables.weights) > _MOST_STATEMENTS
    ):
        return None
    sums = (_counted_votes if is_vote(tables) else _float_sums)(tables, targets)
    # Comparing bits saves an instruction in each test, but every feature must be checked for NaN.
    width = int(tables.features.max()) + 1
    compares_bits = max(2 * len(np.unique(tables.features)), width) <= tables.longest_walk
    test = partial(_bits_go_left if compares_bits else _float_goes_left, tables)
    body = [*(_replace_nans(tables, width) if compares_bits else ()), *sums.before]
    for tree in range(len(tables.roots)):
        body += _tree(tables, tree, test, sums)
    parameters = "const TreesShape&, const uint8_t*, const float* x, float* scores"
    attribute = "GB_SMALLEST" if compares_bits else "GB_COMPACT"
    lines = [f"  {attribute} auto operator()({parameters}) const {{"]
    lines += [*(f"    {line}" for line in (*body, *sums.after)), "  }"]
    if not compares_bits:
        return Functor("Forest", "\n".join(lines))
    copies = allocate((2 if tables.missing_left.size else 1, width), FLOAT)
    return Functor("Forest", "\n".join(["  float* copies;", *lines]), (copies,))


def _float_sums(tables: TreeTables, targets: int) -> _Sums:
    # Most leaves of a random forest have one weight. As a literal, each would load it again.
    [(common, _)] = Counter(tables.weights.tolist()).most_common(1)
    before = [f"float sum{target} = 0;" for target in range(targets)]
    before += [f"const volatile float stored = {literal(common, FLOAT)};"]
    before += ["[[maybe_unused]] const float common = stored;"]
    return _Sums(
        before,
        lambda target, x: f"sum{target} += {'common' if x == common else literal(x, FLOAT)};",
        [
            *(f"scores[{target}] = sum{target};" for target in range(targets)),
            "return UnknownBest{};",
        ],
    )


def _counted_votes(tables: TreeTables, targets: int) -> _Sums:
    """Where all weights are equal, this counts them, with several targets in each word.

    A table then gives what adding that many weights one by one would, with the same rounding.
    """
    trees, weight = len(tables.roots), tables.weights[tables.weights != 0][0]
    bits = trees.bit_length()
    places = [divmod(target, 32 // bits) for target in range(targets)]
    with np.errstate(over="ignore"):
        totals = [0.0, *np.cumsum(np.full(trees, weight, FLOAT)).tolist()]
    after = [
        f"static constexpr float kSums[] = {{{', '.join(literal(x, FLOAT) for x in totals)}}};"
    ]
    for target, (word, field) in enumerate(places):
        after += [f"const uint32_t count{target} = votes{word} >> {bits * field} & {2**bits - 1};"]
        after += [f"scores[{target}] = kSums[count{target}];"]
    if tables.base.size or targets == 1 or not all(a < b for a, b in pairwise(totals)):
        after += ["return UnknownBest{};"]
    else:
        after += ["int best = 0;", "uint32_t most = count0;"]
        after += (f"if (count{i} > most) most = count{i}, best = {i};" for i in range(1, targets))
        after += ["return best;"]
    return _Sums(
        [f"uint32_t votes{word} = 0;" for word in range(places[-1][0] + 1)],
        lambda target, _: f"votes{places[target][0]} += 1u << {bits * places[target][1]};",
        after,
    )


def _replace_nans(tables: TreeTables, width: int) -> Iterator[str]:
    """Defines `high` and `low`, the features with each NaN above or below all numbers.

    Both are `x` itself unless a sum of the features' products is a NaN, which is a cheap test.
    """
    yield from (f"[[maybe_unused]] const float* {name} = x;" for name in ("high", "low"))
    used = np.unique(tables.features)
    first, *others = (" * ".join(f"x[{i}]" for i in used[at:][:2]) for at in range(0, len(used), 2))
    yield f"float total = {first};"
    yield from (f"total += {pair};" for pair in others)
    yield "if (to_bits(total) << 1 > kInfinityBits << 1) {"
    yield f"  high = with_nans_as(~kSignBit, x, {width}, copies);"
    if tables.missing_left.size:
        yield f"  low = with_nans_as(~0u, x, {width}, copies + {width});"
    yield "}"


def _tree(tables: TreeTables, tree: int, test: Callable[[int], str], sums: _Sums) -> Iterator[str]:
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
        yield f"{start}if ({test(split)}) goto {left}; else goto {right};"
    for link in sorted(leaves):
        leaf = link + (int(tables.first_leaves[tree]) if tables.first_leaves.size else 0)
        span = tables.first_weights[leaf : leaf + 2].tolist() or [leaf, leaf + 1]
        terms = ((tables.targets[i], tables.weights[i]) for i in range(*span))
        added = "".join(f"{sums.add(int(target), float(x))} " for target, x in terms if x)
        yield f"leaf{tree}_{link}: {added}goto end{tree};"
    yield f"end{tree}:;"


def _is_missing_left(tables: TreeTables, split: int) -> bool:
    return bool(tables.missing_left.size and tables.missing_left[split // 8] >> split % 8 & 1)


def _bits_go_left(tables: TreeTables, split: int) -> str:
    """As signed integers, the bits of floats are in order, except among the negative ones.

    Those are the largest as unsigned integers, in reverse order.
    """
    first = float32_bits_of(int(tables.thresholds[split]))
    x = f"{'low' if _is_missing_left(tables, split) else 'high'}[{tables.features[split]}]"
    if first & _SIGN_BIT:
        return f"to_bits({x}) > {first:#x}u"
    return f"bit_cast<int32_t>({x}) < {first:#x}"


def _float_goes_left(tables: TreeTables, split: int) -> str:
    """Of `x < first` and the equal `x <= previous`, this takes the one with the rounder number.

    For a threshold of zero, that is never a denormal, which a CPU may be set to flush.
    """
    key, x = int(tables.thresholds[split]), f"x[{tables.features[split]}]"
    first = np.float32(float32_of(key))
    is_strict = first.view(np.uint32) % 2 == 0
    limit = literal(float(first) if is_strict else float32_of(key - 1), FLOAT)
    if _is_missing_left(tables, split):
        return f"!({x} {'>=' if is_strict else '>'} {limit})"
    return f"{x} {'<' if is_strict else '<='} {limit}"
