"""Records a module's state pairs in its ONNX export, for `normalize` to pick up."""

from collections.abc import Callable, MutableSequence
from typing import Any

import numpy as np
import onnx

from glowbridge.frontend.pytorch.flat_call import FlatCall
from glowbridge.graph.network import State
from glowbridge.graph.protos import upstream
from glowbridge.graph.state_marks import mark_states
from glowbridge.graph.traits import WEIGHTED
from glowbridge.options import ModelOptions


def annotate_state(model: onnx.ModelProto, flat: FlatCall, options: ModelOptions) -> None:
    """Marks the state in `model`, after removing the state that no output depends on."""
    graph, pairs = model.graph, flat.pairs if not options.no_state else {}
    pairs = {name: output for name, output in pairs.items() if name not in options.constants}
    if _is_preprocessing(graph, flat) and not options.state_pairs:
        pairs = {name: output for name, output in pairs.items() if name not in flat.updated}
    outputs = {*flat.result_names, *options.state_pairs.values()}
    needed = upstream(graph, [*outputs, *(pairs[k] for k in flat.updated if k in pairs)], pairs)
    if unneeded := set(flat.output_names) - needed:
        _remove_if(graph.output, lambda value: value.name in unneeded)
        _remove_if(graph.input, lambda x: x.name in flat.state.resets and x.name not in needed)
        _remove_if(graph.node, lambda node: needed.isdisjoint(node.output))
    resets = {name: np.zeros_like(flat.inputs[name].numpy(force=True)) for name in flat.updated}
    resets |= {name: tensor.numpy(force=True) for name, tensor in flat.state.resets.items()}
    mark_states(model, (State(name, output, resets[name]) for name, output in pairs.items()))


def _is_preprocessing(graph: onnx.GraphProto, flat: FlatCall) -> bool:
    """Whether the only input is updated in place before any layer with weights reads it.

    Examples are `x -= mean` and an in-place ReLU. Such an input is data: as state, it would leave
    the network with no input.
    """
    if len(flat.call.inputs) != 1 or not flat.updated:
        return False
    before = upstream(graph, flat.updated.values())
    weighted = [node for node in graph.node if node.op_type in WEIGHTED]
    return bool(weighted) and all(before.isdisjoint(node.output) for node in weighted)


def _remove_if(items: MutableSequence[Any], condition: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(items))):
        if condition(items[index]):
            del items[index]
