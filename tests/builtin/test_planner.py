import itertools
import random

from glowbridge.backends.builtin.planner import Block, plan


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
