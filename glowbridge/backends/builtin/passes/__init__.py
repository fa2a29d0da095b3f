"""Rewrites of the primitives, one in each module, and the order in which they run."""

from glowbridge.backends.builtin.ir.primitives import Primitive
from glowbridge.backends.builtin.passes.exact_floats import depthwise_on_floats
from glowbridge.backends.builtin.passes.feedback import flush_feedback
from glowbridge.backends.builtin.passes.fitting import fit_to_target
from glowbridge.backends.builtin.passes.fuse import fuse
from glowbridge.backends.builtin.passes.integer_pruning import drop_unread_channels
from glowbridge.backends.builtin.passes.masking import skip_masked
from glowbridge.backends.builtin.passes.ordering import in_frugal_order
from glowbridge.backends.builtin.passes.pruning import drop_dead_channels
from glowbridge.backends.builtin.passes.strips import in_cached_strips, in_strips
from glowbridge.backends.builtin.passes.tabulating import tabulate_inputs
from glowbridge.graph.network import Network
from glowbridge.options import BuildOptions


def optimize(primitives: list[Primitive], network: Network, build: BuildOptions) -> list[Primitive]:
    """The passes that come before fusion leave it to drop what they no longer read."""
    drop_unread_channels(primitives, build.target.lanes)
    primitives = fit_to_target(depthwise_on_floats(primitives, build), build)
    primitives = tabulate_inputs(primitives, build)
    primitives = fuse(skip_masked(primitives))
    flush_feedback(primitives, network.states)
    drop_dead_channels(primitives, build.target.lanes)
    return primitives


def arrangements(primitives: list[Primitive], build: BuildOptions) -> list[list[Primitive]]:
    """The orders that are worth planning memory for, the model's own first."""
    if build.optimize == "speed":
        return [in_cached_strips(primitives, build.target)]
    frugal = in_frugal_order(primitives)
    orders = [primitives] if frugal == primitives else [primitives, frugal]
    return list(map(in_strips, orders))
