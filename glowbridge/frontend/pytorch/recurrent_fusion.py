"""Re-fuses the recurrent layers that `run_decompositions()` took apart, to expose their state.

Each FX node still records the function that it came from. The arguments of that call are found by
trial: on random operands, the fused operator has to give what the decomposed nodes give.
"""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten
_LAYERS = {
    "lstm": _aten.lstm.input,
    "gru": _aten.gru.input,
    "rnn_tanh": _aten.rnn_tanh.input,
    "rnn_relu": _aten.rnn_relu.input,
}
_CELLS = {f"{name}_cell": getattr(_aten, f"{name}_cell").default for name in _LAYERS}
# Linear layers are fused too: decomposed, they fold the batch into time and hide the time axis.
_TARGETS = _LAYERS | _CELLS | {"linear": _aten.linear.default}
_ORDER = ("weight", "bias", "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
_WEIGHT = re.compile(rf"({'|'.join(_ORDER)})(?:_l(\d+))?(_reverse)?")


def fuse_recurrent_layers(module: fx.GraphModule) -> list[str]:
    """Edits `module` in place, and returns the paths of the layers that could not be fused.

    Bidirectional layers aren't listed, since they have no state to carry.
    """
    runs = itertools.groupby(list(module.graph.nodes), _origin)
    calls = [(function, list(nodes)) for (function, _), nodes in runs]
    decomposed = [
        (function, nodes)
        for function, nodes in calls
        if function in _TARGETS and all(node.target is not _TARGETS[function] for node in nodes)
    ]
    if all(function == "linear" for function, _ in decomposed):
        return []
    unfused = []
    for function, nodes in decomposed:
        operands = (str(x.target) for node in nodes for x in node.all_input_nodes)
        has_no_state = function == "linear" or any(x.endswith("_reverse") for x in operands)
        if not _replace(module, nodes, function) and not has_no_state:
            *_, (path, _) = nodes[0].meta.get("nn_module_stack", {"": ("", "")}).values()
            unfused.append(path or function)
    module.graph.eliminate_dead_code()
    module.recompile()
    return unfused


def _origin(node: fx.Node) -> tuple[str, object]:
    """The function that a node was traced from, and an id of that call."""
    call, function = node.meta.get("torch_fn") or ("", "")
    return function.rpartition(".")[2], call


def _replace(module: fx.GraphModule, nodes: Sequence[fx.Node], function: str) -> bool:
    """Replaces `nodes` with one call of `function`, if some choice of arguments matches them."""
    inside = set(nodes)
    operands = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    weights = sorted(filter(_weight_order, operands), key=_weight_order)
    data = [x for x in operands if x not in weights]
    results = [node for node in nodes if not inside.issuperset(node.users)]
    if not weights or not 0 < len(data) <= 3:
        return False
    values = _run(module, nodes, data)
    target = _TARGETS[function]
    for arguments in _candidate_calls(function, data, weights):
        # The operator raises if the operands don't fit in this order.
        with suppress(RuntimeError, IndexError, TypeError):
            with torch.backends.mkldnn.flags(enabled=False):  # oneDNN doesn't check shapes.
                returned = target(*fx.node.map_arg(arguments, values.__getitem__))
            outputs = returned if isinstance(returned, tuple) else (returned,)
            matches = [_position_of(values[result], outputs) for result in results]
            if None in matches:
                continue
            with module.graph.inserting_before(nodes[0]):
                call = module.graph.call_function(target, arguments)
                for result, position in zip(results, matches, strict=True):
                    part = module.graph.call_function(operator.getitem, (call, position))
                    part = part if returned is outputs else call
                    part.meta["val"] = result.meta["val"]
                    result.replace_all_uses_with(part)
            call.meta["nn_module_stack"] = nodes[0].meta.get("nn_module_stack")
            return True
    return False


def _weight_order(node: fx.Node) -> tuple[int, ...]:
    """A sort key for ATen's list of a layer's weights. It is empty for any other node."""
    found = node.op == "get_attr" and _WEIGHT.fullmatch(str(node.target).rpartition(".")[2])
    if not found:
        return ()
    kind, layer, reverse = found.groups()
    return int(layer or 0), bool(reverse), _ORDER.index(kind)


def _run(
    module: fx.GraphModule, nodes: Sequence[fx.Node], data: Sequence[fx.Node]
) -> dict[Any, Any]:
    """Evaluates the nodes and their operands, with random values for `data`."""
    random, interpreter = torch.Generator().manual_seed(0), fx.Interpreter(module)
    for node in data:
        example = node.meta["val"]
        shape = [int(size) for size in example.shape]
        interpreter.env[node] = torch.randn(shape, generator=random, dtype=example.dtype)
    with torch.no_grad():
        for node in (x for piece in nodes for x in (*piece.all_input_nodes, piece)):
            if node not in interpreter.env:
                interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env


def _candidate_calls(
    function: str, data: Sequence[fx.Node], weights: Sequence[fx.Node]
) -> Iterator[tuple[Any, ...]]:
    """Yields each argument list that the original call could have had."""
    layers, reverse, parts = zip(*map(_weight_order, weights), strict=True)
    has_biases = _ORDER.index("bias_ih") in parts
    settings = has_biases, max(layers) + 1, 0.0, False, any(reverse)
    for x, *starts in itertools.permutations(data):
        state = [starts] if function.startswith("lstm") else starts
        if function not in _LAYERS:
            yield x, *state, *weights
            continue
        # With one time step and a batch of one, both layouts match, and only this transpose shows
        # which was used.
        is_transposed = any(user.target is _aten.permute.default for user in x.users)
        for batch_first in (is_transposed, not is_transposed):
            yield x, *state, list(weights), *settings, batch_first


def _position_of(value: torch.Tensor, outputs: Sequence[torch.Tensor]) -> int | None:
    for position, output in enumerate(outputs):
        if output.shape == value.shape and torch.allclose(output, value, 1e-4, 1e-5):
            return position
    return None
