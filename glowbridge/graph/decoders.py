"""Finds the input through which a decoder takes a block of tokens in one step."""

import numpy as np

from glowbridge.core.arrays import Array
from glowbridge.graph.lengths import Extent
from glowbridge.graph.network import Network, shape_of
from glowbridge.graph.values import dtype_of, name_of, required, sole_consumer


def earlier_tokens(network: Network) -> str | None:
    """Names the input for the tokens that come before a step's last one, if there is one.

    The model only joins it to the input of the last token, and its caches store an entry for each.
    """
    counts = {state.cache.count for state in network.states if state.cache}
    for value in network.model.graph.inputs:
        join, size = sole_consumer(value), (shape_of(value) or (0,))[-1]
        if not (isinstance(size, Extent) and size.low == 0 and counts == {size + 1}):
            continue
        if join is not None and join.op_type == "Concat" and join.inputs[0] is value:
            last = required(join.inputs[-1])
            if last.is_graph_input() and shape_of(join.outputs[0]) == (1, size + 1):
                return name_of(value)
    return None


def no_earlier_tokens(network: Network) -> dict[str, Array]:
    """Returns that input, empty, for a step of one token. Other models get no inputs."""
    name = earlier_tokens(network)
    return {
        name_of(value): np.zeros((1, 0), dtype_of(value))
        for value in network.model.graph.inputs
        if value.name == name
    }
