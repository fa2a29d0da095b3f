"""Fuses the nodes that quantize activations in blocks (`graph/block_quantization.py`).

They become `QuantizeBlocks`, which gives the levels, and each block's scale and sum of levels, and
`DequantizeBlocks`, which reads all three. A product's lowering rule looks through the latter. The
Gather of an embedding that is tied to such a product becomes `GatherTied`.
"""

import onnx_ir as ir

from glowbridge.graph.block_quantization import block_of
from glowbridge.graph.cleanup import remove_dead_nodes
from glowbridge.graph.editor import derived_node, insert_before, replace_value
from glowbridge.graph.integer_layers import DOMAIN
from glowbridge.graph.values import is_used, permutation, required


def fuse_blocks(graph: ir.Graph) -> None:
    for node in list(graph):
        if block := block_of(node):
            _fuse(node, block)
    remove_dead_nodes(graph)


def _fuse(node: ir.Node, block: int) -> None:
    [levels], scale = node.outputs, required(node.inputs[1])
    results = [ir.val(None, like.dtype, like.shape) for like in (levels, scale, scale)]
    attributes = {"block_size": block}
    fused = ir.node("QuantizeBlocks", node.inputs[:1], attributes, outputs=results, domain=DOMAIN)
    fused.name = node.name
    node.prepend(fused)
    for reader in levels.consumers():
        is_inverse = reader.op_type == "DequantizeLinear" and [*reader.inputs] == [levels, scale]
        if is_inverse and all(_agree(name, node, reader) for name in ("axis", "block_size")):
            real = _substitute(reader, "DequantizeBlocks", results, block)
            for product in real.consumers():
                if product.op_type in ("MatMul", "Gemm") and product.inputs[0] is real:
                    _tie_embeddings(product, block)
    replace_value(levels, results[0])
    results[0].name = results[0].name or levels.name


def _agree(attribute: str, first: ir.Node, second: ir.Node) -> bool:
    return first.attributes.get_int(attribute) == second.attributes.get_int(attribute)


def _substitute(node: ir.Node, operator: str, operands: list[ir.Value], block: int) -> ir.Value:
    fused = derived_node(node, operator, operands, attributes={"block_size": block})
    fused.domain = DOMAIN
    replace_value(node.outputs[0], result := insert_before(node, fused))
    return result


def _tie_embeddings(product: ir.Node, block: int) -> None:
    """Marks the Gathers that read rows of the table whose transpose is the product's weights."""
    table = required(product.inputs[1])
    if not product.attributes.get_int("transB", 0):
        source = table.producer()
        if source is None or source.op_type != "Transpose" or permutation(source) != [1, 0]:
            return
        table = required(source.inputs[0])
    for node in table.consumers():
        reads_rows = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
        if reads_rows and node.graph is product.graph and is_used(node.outputs[0]):
            _substitute(node, "GatherTied", [*map(required, node.inputs)], block)
