"""Rewrites of the primitives, one in each module, and the order in which they run."""

from glowbridge.backends.builtin.ir.primitives import Primitive
from glowbridge.backends.builtin.passes.denormals import flush_denormals
from glowbridge.backends.builtin.passes.embedding_projection import precompute_projections
from glowbridge.backends.builtin.passes.float_depthwise import depthwise_in_float
from glowbridge.backends.builtin.passes.fusion import fuse
from glowbridge.backends.builtin.passes.integer_pruning import prune_integer_channels
from glowbridge.backends.builtin.passes.legalization import legalize
from glowbridge.backends.builtin.passes.masked_matmul import fuse_masked_matmuls
from glowbridge.backends.builtin.passes.pruning import prune_channels
from glowbridge.backends.builtin.passes.reordering import reorder_for_memory
from glowbridge.backends.builtin.passes.strips import strips_for_cache, strips_for_size
from glowbridge.graph.network import Network
from glowbridge.options import BuildOptions


def optimize(primitives: list[Primitive], network: Network, build: BuildOptions) -> list[Primitive]:
    """The passes that come before fusion leave it to drop what they no longer read."""
    prune_integer_channels(primitives, build.target.lanes)
    primitives = legalize(depthwise_in_float(primitives, build), build)
    primitives = precompute_projections(primitives, build)
    primitives = fuse(fuse_masked_matmuls(primitives))
    flush_denormals(primitives, network.states)
    prune_channels(primitives, build.target.lanes)
    return primitives


def arrangements(primitives: list[Primitive], build: BuildOptions) -> list[list[Primitive]]:
    """The orders that are worth planning memory for, the model's own first."""
    if build.optimize == "speed":
        return [strips_for_cache(primitives, build.target)]
    frugal = reorder_for_memory(primitives)
    orders = [primitives] if frugal == primitives else [primitives, frugal]
    return list(map(strips_for_size, orders))
