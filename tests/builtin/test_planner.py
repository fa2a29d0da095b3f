"""The memory planner's offsets are valid, and near its lower bound."""

import itertools
import random
from dataclasses import replace

from glowbridge.backends.builtin.memory.planner import Block, plan


def test_blocks_that_are_live_together_share_memory_only_where_permitted():
    draw = random.Random(0)
    for _ in range(200):
        blocks = []
        for step in range(draw.randint(1, 30)):
            sources = tuple(draw.sample(range(step), min(step, 2)))
            blocks.append(Block(draw.randint(1, 999), step, step + draw.randint(0, 5), sources))
        result = plan(blocks, 64)
        placed = list(zip(itertools.count(), blocks, result.offsets))
        assert all(at % 64 == 0 and at + block.size <= result.size for _, block, at in placed)
        assert result.lower_bound <= result.size <= 1.3 * result.lower_bound
        for (i, a, a_at), (_, b, b_at) in itertools.combinations(placed, 2):
            if b.first <= a.last and a_at < b_at + b.size and b_at < a_at + a.size:
                assert i in b.may_overwrite
                assert (a.last, a_at) == (b.first, b_at)


def test_a_chain_needs_only_its_largest_pair():
    draw = random.Random(1)
    for _ in range(100):
        sizes = [64 * draw.randint(1, 99) for _ in range(20)]
        result = plan([Block(size, i, i + 1) for i, size in enumerate(sizes)], 64)
        assert result.size == max(map(sum, itertools.pairwise(sizes)))


def test_overwriting_needs_one_block():
    blocks = [Block(640, i, i + 1, (i - 1,) if i else ()) for i in range(5)]
    assert plan(blocks, 64).size == 640


def test_nothing_needs_nothing():
    assert plan([], 64).size == 0


def overlap_chain(draw, length, most):
    sizes = [draw.randint(1, most) for _ in range(length)]
    return [
        Block(size, i, i + 1, may_overlap=(i - 1, draw.randint(0, size)) if i else None)
        for i, size in enumerate(sizes)
    ]


def is_valid(blocks, offsets):
    for (i, a), (j, b) in itertools.combinations(enumerate(blocks), 2):
        distance = (
            b.may_overlap[1]
            if b.may_overlap and (b.may_overlap[0], a.last) == (i, b.first)
            else b.size
        )
        if b.first <= a.last and offsets[i] - distance < offsets[j] < offsets[i] + a.size:
            return False
    return True


def test_an_overlapping_chain_meets_a_bound_that_no_placement_beats():
    draw = random.Random(2)
    for _ in range(60):
        blocks = overlap_chain(draw, 4, 5)
        result = plan(blocks, 1)
        assert is_valid(blocks, result.offsets)
        assert result.size == result.lower_bound
        tighter = itertools.product(*(range(result.size - block.size) for block in blocks))
        assert not any(is_valid(blocks, offsets) for offsets in tighter)


def test_overlapping_blocks_keep_clear_of_those_that_live_longer():
    draw = random.Random(3)
    for _ in range(40):
        blocks = [
            replace(block, last=block.last + draw.choice([0, 0, 0, 3]))
            for block in overlap_chain(draw, 25, 999)
        ]
        result = plan(blocks, 1)
        assert is_valid(blocks, result.offsets)
        assert result.lower_bound <= result.size <= 1.3 * result.lower_bound
