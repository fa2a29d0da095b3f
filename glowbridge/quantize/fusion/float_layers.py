"""Lists the layers that still compute in float after QDQ fusion, each with the reason.

The list goes into the manifest, and into the reports of `compile` and `inspect`.
"""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from glowbridge.bundle.compiled import FloatLayer
from glowbridge.graph.network import PART_OF
from glowbridge.graph.traits import DATA_MOVEMENT
from glowbridge.graph.values import name_of
from glowbridge.quantize.front_ends import front_ends
from glowbridge.quantize.fusion.qlinear import QLINEAR

_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_INTEGER_SUMS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
_FLOAT_RESULT = "its sums are integers, but its result isn't"


def float_layers(graph: ir.Graph, reasons: Mapping[ir.Node, str]) -> tuple[FloatLayer, ...]:
    """Lists the float layers. `reasons` says why fusion gave up on those that it tried."""
    found: dict[str, FloatLayer] = {}
    sums = {name_of(n): _INTEGER_SUMS[n.op_type] for n in graph if n.op_type in _INTEGER_SUMS}
    scales = _scale_computations(graph)
    front_end = {node for nodes, _ in front_ends(graph) for node in nodes}
    for node in filter(_computes_in_float, (x for x in graph.all_nodes() if x not in scales)):
        layer = node.metadata_props.get(PART_OF, f"{node.op_type} {node.name}")
        operator, name = layer.split(" ", 1)
        # A decomposed layer is listed once, with the reason of its most informative part.
        if name in sums:
            found[name] = FloatLayer(name, sums[name], _FLOAT_RESULT)
        elif node.op_type not in _CONVERSIONS or name not in found:
            reason = reasons.get(node) or _default_reason(operator, node in front_end)
            found[name] = FloatLayer(name, operator, reason)
    return tuple(found.values())


def wholly_float(layers: Iterable[FloatLayer]) -> frozenset[str]:
    """Returns the names of the listed layers that are no conversions, and have no integer sums."""
    return frozenset(
        x.layer for x in layers if x.operator not in _CONVERSIONS and x.reason != _FLOAT_RESULT
    )


def _scale_computations(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that find a scale or a zero point at run time. They count as the conversion."""
    pending = [x for node in graph if node.op_type == "QuantizeLinear" for x in node.inputs[1:]]
    found = set()
    while pending:
        value = pending.pop()
        if value and value.shape == () and (node := value.producer()) and node not in found:
            found.add(node)
            pending += node.inputs
    return found


def _computes_in_float(node: ir.Node) -> bool:
    inputs = [value for value in node.inputs if value and value.const_value is None]
    has_floats = any(x.dtype and x.dtype.is_floating_point() for x in (*inputs, *node.outputs))
    return bool(inputs) and has_floats and node.op_type not in DATA_MOVEMENT


def _default_reason(operator: str, is_in_front_end: bool) -> str:
    if operator in QLINEAR:
        return "its sums are integers, but its scales are not one constant for each channel"
    if operator in _CONVERSIONS:
        return "it converts between floats and integers"
    if is_in_front_end:
        return "it is in a front end, whose logarithm would magnify rounding"
    return "the model doesn't quantize its result"
