"""Fuses the nodes that quantize activations in blocks (`graph/block_quantization.py`).

They become `QuantizeBlocks`, which gives the levels, and each block's scale and sum of levels, and
`DequantizeBlocks`, which reads all three. A product's lowering rule looks through the latter.
"""

import onnx_ir as ir

from glowbridge.graph.block_quantization import block_of
from glowbridge.graph.cleanup import remove_dead_nodes
from glowbridge.graph.editor import derived_node, insert_before, replace_value
from glowbridge.graph.integer_layers import DOMAIN
from glowbridge.graph.values import required


def fuse_blocks(graph: ir.Graph) -> None:
    for node in list(graph):
        if block := block_of(node):
            _fuse(node, block)
    remove_dead_nodes(graph)


def _fuse(node: ir.Node, block: int) -> None:
    [levels], scale = node.outputs, required(node.inputs[1])
    results = [ir.val(None, like.dtype, like.shape) for like in (levels, scale)]
    results.append(ir.val(None, ir.DataType.INT32, scale.shape))
    attributes = {"block_size": block}
    fused = ir.node("QuantizeBlocks", node.inputs[:1], attributes, outputs=results, domain=DOMAIN)
    fused.name = node.name
    node.prepend(fused)
    for reader in levels.consumers():
        is_inverse = reader.op_type == "DequantizeLinear" and [*reader.inputs] == [levels, scale]
        if is_inverse and all(_agree(name, node, reader) for name in ("axis", "block_size")):
            inverse = derived_node(reader, "DequantizeBlocks", results, attributes=attributes)
            inverse.domain = DOMAIN
            replace_value(reader.outputs[0], insert_before(reader, inverse))
    replace_value(levels, results[0])
    results[0].name = results[0].name or levels.name


def _agree(attribute: str, first: ir.Node, second: ir.Node) -> bool:
    return first.attributes.get_int(attribute) == second.attributes.get_int(attribute)
