"""Calls a module before its export, to learn the names of its outputs and to find all of its state.

State is either an argument that `forward` updates in place, or an attribute that it changes and
reads again.
"""

from contextlib import nullcontext, suppress
from typing import Any

import torch

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import listing
from glowbridge.frontend.pytorch.eval_mode import eval_mode
from glowbridge.frontend.pytorch.flat_call import FlatCall
from glowbridge.frontend.pytorch.forward_signature import ExampleCall, name_outputs
from glowbridge.frontend.pytorch.quantized import is_quantized
from glowbridge.frontend.pytorch.state.discovery import Forward, StateDiscovery, outputs_match
from glowbridge.frontend.pytorch.state.inplace_arguments import ArgumentTracker
from glowbridge.frontend.pytorch.state.leaves import NO_STATE_HINT
from glowbridge.frontend.pytorch.state.module_state import ModuleState, Tensors
from glowbridge.frontend.pytorch.state.output_names import LstmStateTracker
from glowbridge.frontend.pytorch.state.snapshot import Snapshot, same_values
from glowbridge.frontend.pytorch.trace_guard import TraceGuard
from glowbridge.options import ModelOptions


def find_output_names(module: torch.nn.Module, saved: Snapshot, call: ExampleCall) -> list[str]:
    """Calls the module once, and returns the names of the tensors that it returns."""
    with eval_mode(module, saved) as net:
        clones = {key: tensor.clone() for key, tensor in call.inputs.items()}
        guard = TraceGuard(clones.values()) if is_quantized(module) else nullcontext()
        states = LstmStateTracker(clones)
        with guard, states:
            arguments = call.arguments(clones.values())
            result = net(*arguments.args, **arguments.kwargs)
        return states.rename(name_outputs(result, call.inputs))


def find_state(
    tracker: ArgumentTracker, results: list[str], options: ModelOptions
) -> tuple[FlatCall, bool]:
    """Returns the call with its state, and whether calling the module changes anything at all."""
    module, call = tracker.module, tracker.call
    inputs = [call.inputs, _other_inputs(tracker, options)]
    discovery = StateDiscovery(module, tracker.saved, tracker, inputs)
    if not discovery.is_repeatable():
        raise ModelError(
            "forward gives other results for the same inputs, though its tensors and attributes "
            "were put back. It draws random numbers outside PyTorch, or keeps state where "
            "glowbridge can't see it, as in an iterator. Keep state in the module's attributes"
        )
    updated = tracker.output_names(results)
    changes, state = bool(discovery.changed or updated), ModuleState()
    if not options.no_state:
        tracker.refuse_growing_arguments(inputs[1])
        if isinstance(module, torch.jit.ScriptModule):
            changes |= _refuse_script_state(module, tracker, inputs[1])
        else:
            state = discovery.state({*call.inputs, *results, *updated.values()})
    return FlatCall(call, results, updated, state), changes


def _other_inputs(tracker: ArgumentTracker, options: ModelOptions) -> Tensors:
    """Inputs that differ from the examples, since zeros can leave a state unchanged."""
    examples, generator = tracker.call.inputs, torch.Generator().manual_seed(0)
    free = {name: x for name, x in examples.items() if name not in options.constants}
    floats = {
        name: torch.rand(x.shape, generator=generator).to(x)
        for name, x in free.items()
        if x.is_floating_point()
    }
    ones = {name: torch.ones_like(x) for name, x in free.items() if not x.any()}
    for changed in (ones | floats, floats):
        # The module may refuse these values.
        with suppress(Exception), eval_mode(tracker.module, tracker.saved) as net:
            tracker(net, examples | changed)
            return examples | changed
    return examples


def _refuse_script_state(module: torch.jit.ScriptModule, run: Forward, given: Tensors) -> bool:
    """Raises if a TorchScript module reads attributes that it updates, as its exporter loses those.

    Returns whether the module updates any attribute.
    """
    with eval_mode(module) as net:
        first, *later = ({k: x.clone() for k, x in run(net, given).items()} for _ in range(3))
        before = dict(module.named_buffers())
        paths = [path for path, now in net.named_buffers() if not same_values(now, before[path])]
    graph: Any = module.inlined_graph
    paths += [node.s("name") for node in graph.findAllNodes("prim::SetAttr")]
    if not all(outputs_match(first, results) for results in later):
        raise ModelError(
            f"forward changes {listing(map(repr, dict.fromkeys(paths))) or 'an attribute'} and "
            "reads it again, and that can't be carried for TorchScript. Compile the Python "
            f"module, or a torch.export archive of it, {NO_STATE_HINT}"
        )
    return bool(paths)
