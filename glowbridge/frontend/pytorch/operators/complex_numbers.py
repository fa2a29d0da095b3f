"""Rewrites arithmetic on complex tensors as arithmetic on their real and imaginary parts.

ONNX has no complex operators, and the exporter translates only a few. Separate parts also suit
vector code better than pairs do. An operator without a rule here, such as an FFT, gets its complex
operands back and is left to the exporter. The graph must be free of in-place operators.
"""

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree

from glowbridge.frontend.pytorch.operators.complex_rules import RULES, Complex, linear_rule

_aten = torch.ops.aten


def uses_complex(program: torch.export.ExportedProgram) -> bool:
    return any(map(_is_complex, program.graph.nodes))


def fft_decompositions(program: torch.export.ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """Returns a table that exposes the padding, slicing and conjugation in `torch.fft`'s calls."""
    table = torch.export.default_decompositions()
    targets: list[Any] = [node.target for node in program.graph.nodes]
    return {x: table[x] for x in targets if str(x).startswith("aten.fft_") and x in table}


def split_complex(module: fx.GraphModule) -> None:
    """Edits the module, so that complex tensors remain only where an operator needs them."""
    graph, tracer = module.graph, _Tracer(module.graph)
    parts: dict[fx.Node, Complex] = {}
    for node in list(graph.nodes):
        if node.target is _aten._neg_view.default:  # It gives the imaginary part of a conjugate.
            node.target = _aten.neg.default
        if _is_complex(node) or any(x in parts for x in node.all_input_nodes):
            tracer.origin = node
            with graph.inserting_before(node):
                result = _rewrite(node, parts, tracer)
            if isinstance(result, Complex):
                parts[node] = result
            elif result is not None:
                node.replace_all_uses_with(result.node)
    # A check of a complex tensor's type would keep it alive. The export drops checks anyway.
    for check in graph.find_nodes(op="call_function", target=_aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    graph.eliminate_dead_code()
    module.recompile()


def _is_complex(node: fx.Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("val"))
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in values)


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Adds the calls on its proxies to the graph, under the name and source line of `origin`."""

    origin: fx.Node

    def create_node(self, kind: str, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        node = super().create_node(kind, target, *arguments, **keywords)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        fakes = (x.meta.get("val") for x in self.graph.nodes)
        mode = next(x.fake_mode for x in fakes if hasattr(x, "fake_mode"))
        with mode, enable_python_dispatcher():  # Some shape rules in C++ would fix a length.
            node.meta.update(self.origin.meta, val=target(*args, **kwargs))
        node.meta.pop("unbacked_bindings", None)
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_function", target, args, kwargs)


def _rewrite(node: fx.Node, parts: dict[fx.Node, Complex], tracer: _Tracer) -> Any:
    """Returns the node's parts or its real replacement, or None if it is real and stays."""

    def traced(operand: fx.Node) -> Any:
        return parts.get(operand) or tracer.proxy(operand)

    args: Any
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), traced)
    if node.target is getitem and isinstance(args[0], Complex):
        return Complex(*(part[args[1]] for part in args[0].parts))
    if isinstance(node.target, torch._ops.OpOverload):
        if rule := RULES.get(node.target.overloadpacket):
            if (result := rule(*args, **kwargs)) is not NotImplemented:
                return result
        elif result := linear_rule(tracer.call, node.target, args, kwargs):
            return result if _is_complex(node) else result.re

    for operand in filter(parts.__contains__, node.all_input_nodes):
        if operand.op != "placeholder":
            joined: Any = torch.view_as_complex(parts[operand].pairs())  # It is a proxy.
            node.replace_input_with(operand, joined.node)
    if not (_is_complex(node) and isinstance(node.meta["val"], torch.Tensor)):
        return None
    after = node.next
    while after.op == "placeholder":
        after = after.next
    with node.graph.inserting_before(after):
        return Complex.of_pairs(tracer.call(_aten.view_as_real.default, tracer.proxy(node)))
