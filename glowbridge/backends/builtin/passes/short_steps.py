"""An analysis that decides whether a bundle can take a step shorter than the compiled length.

In a streamable network, only the recurrent layers mix positions. A short step repeats its last
position to the end of each input, and these layers stop there and repeat their last result. So
every tensor repeats its last real position, and a layer that takes the last one gets that.
"""

from glowbridge.backends.builtin.ir.primitives import ControlFlow, Recurrent
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.graph.network import static_shape
from glowbridge.graph.subgraphs import subgraphs


def longest_step(program: Program) -> int | None:
    """Return the compiled length if shorter steps are possible, and otherwise None."""
    network, primitives = program.network, program.primitives
    if program.lengths:
        return None
    graph, axes = network.model.graph, network.stream_axes
    given = {static_shape(x)[axes[x.name]] for x in graph.inputs if x.name and x.name in axes}
    looped = {layer.x.shape[0] for layer in primitives if isinstance(layer, Recurrent)}
    nested = any(isinstance(p, ControlFlow) for p in primitives) or any(map(subgraphs, graph))
    is_one_length = given == looped and len(given) == 1 and given != {1}
    return given.pop() if network.allows_short_steps and is_one_length and not nested else None
