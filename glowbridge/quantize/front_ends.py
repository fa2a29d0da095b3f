"""Finds the products of a spectral front end, such as a log-mel or MFCC one.

A power spectrum spans far more than 16 bits can hold, and the logarithm after it magnifies the
rounding of its small values. In float, these products also run as an FFT and a banded filter bank,
so there they cost less than in integers.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from glowbridge.graph.fourier_basis import find_basis
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.traversal import reachable
from glowbridge.graph.values import constant, name_of
from glowbridge.quantize.epsilon_guards import has_nonnegative_weights
from glowbridge.quantize.roles import is_linear
from glowbridge.quantize.weights import weights_of

_MAGNITUDES = {"Abs", "Pow", "ReduceL2", "ReduceSumSquare"}
_IN_NETWORKS = {"Gelu", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh", *RECURRENT_OPERATORS}
_TOLERANCE = 2.0**-10  # of the peak of a wave, which is a quarter of what int8 would round away


def front_end_products(graph: ir.Graph) -> list[str]:
    """Names the linear layers on the way from the inputs through a magnitude to a logarithm.

    After the magnitude, they must be filter banks, whose weights are never negative.
    """
    found: set[ir.Node] = set()
    for before, powers in front_ends(graph):
        if all(map(has_nonnegative_weights, filter(is_linear, powers))):
            found.update(filter(is_linear, before))
    return [name_of(node) for node in graph if node in found]


def front_ends(graph: ir.Graph) -> Iterator[tuple[set[ir.Node], set[ir.Node]]]:
    """Yields the layers up to each logarithm of magnitudes, and those from the magnitudes on."""
    for logarithm in (node for node in graph if node.op_type == "Log"):
        before = reachable([logarithm], ir.Node.predecessors)
        if any(node.op_type in _IN_NETWORKS for node in before):
            continue
        magnitudes = [node for node in before if _is_magnitude(node)]
        if powers := before & reachable(magnitudes, ir.Node.successors):
            yield before, powers


def make_bases_exact(graph: ir.Graph, layers: Collection[str]) -> None:
    """Corrects the filters of those layers that are nearly a Fourier basis, so that an FFT runs.

    Cosines that were computed in float32 are off by up to 1e-4, as their angles are large.
    """
    by_input: defaultdict[ir.Value | None, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if node.op_type == "Conv" and node.name in layers:
            by_input[node.inputs[0]].append(node)
    for nodes in by_input.values():
        filters = {node: weights_of(node)[0].array for node in nodes}
        shapes = {x.shape for x in filters.values()}
        if len(shapes) > 1 or shapes.pop()[1:-1] != (1,):
            continue
        # The convolutions for cosines and for sines are fitted together, to share one window.
        for order in (nodes, nodes[::-1]):
            if basis := find_basis(np.concatenate([filters[x][:, 0] for x in order]), _TOLERANCE):
                for node, exact in zip(order, np.split(basis.weights(), len(order)), strict=True):
                    node.replace_input_with(1, constant(exact[:, None], name=f"{node.name}/basis"))
                break


def _is_magnitude(node: ir.Node) -> bool:
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    return is_square or node.op_type in _MAGNITUDES
