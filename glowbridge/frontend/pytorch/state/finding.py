"""Calls a module to learn its results' names, and all that it keeps from call to call."""

from contextlib import nullcontext, suppress
from typing import Any

import torch

from glowbridge.core.errors import ModelError
from glowbridge.core.wording import listing
from glowbridge.frontend.pytorch.borrowing import borrowed
from glowbridge.frontend.pytorch.flat_call import FlatCall
from glowbridge.frontend.pytorch.quantized import is_quantized
from glowbridge.frontend.pytorch.state.arguments import WatchedCall
from glowbridge.frontend.pytorch.state.carried import ModuleState, Tensors
from glowbridge.frontend.pytorch.state.discovery import AFRESH, Discovery, agree
from glowbridge.frontend.pytorch.state.result_names import StateNames
from glowbridge.frontend.pytorch.state.snapshot import Snapshot, same_values
from glowbridge.frontend.pytorch.tensors import Call, name_outputs
from glowbridge.frontend.pytorch.tracing import TraceGuard
from glowbridge.options import ModelOptions


def name_results(module: torch.nn.Module, saved: Snapshot, call: Call) -> list[str]:
    with borrowed(module, saved) as lent:
        clones = {key: tensor.clone() for key, tensor in call.inputs.items()}
        guard = TraceGuard(clones.values()) if is_quantized(module) else nullcontext()
        states = StateNames(clones)
        with guard, states:
            arguments = call.arguments(clones.values())
            result = lent(*arguments.args, **arguments.kwargs)
        return states.rename(name_outputs(result, call.inputs))


def find_state(
    module: torch.nn.Module, saved: Snapshot, call: Call, results: list[str], options: ModelOptions
) -> tuple[FlatCall, bool]:
    """The call with its state, and whether calls change anything at all."""
    watched = WatchedCall(call, saved)
    inputs = [call.inputs, _other_inputs(module, saved, watched, call, options)]
    discovery = Discovery(module, saved, watched, inputs)
    if not discovery.is_repeatable():
        raise ModelError(
            "forward gives other results for the same inputs, though its tensors and attributes "
            "were put back. It draws random numbers outside PyTorch, or keeps state where "
            "glowbridge can't see it, as in an iterator. Keep state in the module's attributes"
        )
    updated = watched.output_names(results, call.inputs)
    changes, state = bool(discovery.changed or updated), ModuleState()
    if not options.no_state:
        watched.refuse_growing_arguments(module, inputs[1])
        if isinstance(module, torch.jit.ScriptModule):
            changes |= _refuse_script_state(module, watched, inputs[1])
        else:
            state = discovery.state({*call.inputs, *results, *updated.values()})
    return FlatCall(call, results, updated, state), changes


def _other_inputs(
    module: torch.nn.Module, saved: Snapshot, run: WatchedCall, call: Call, options: ModelOptions
) -> Tensors:
    """Inputs that differ from the examples, since zeros can leave a state as it was."""
    generator = torch.Generator().manual_seed(0)
    free = {name: x for name, x in call.inputs.items() if name not in options.constants}
    floats = {
        name: torch.rand(x.shape, generator=generator).to(x)
        for name, x in free.items()
        if x.is_floating_point()
    }
    ones = {name: torch.ones_like(x) for name, x in free.items() if not x.any()}
    for changed in (ones | floats, floats):
        with suppress(Exception), borrowed(module, saved) as lent:  # It may refuse these values.
            run(lent, call.inputs | changed)
            return call.inputs | changed
    return call.inputs


def _refuse_script_state(module: torch.jit.ScriptModule, run: WatchedCall, given: Tensors) -> bool:
    """PyTorch's exporter for TorchScript loses such updates. Returns whether there are any."""
    with borrowed(module) as lent:
        first, *later = ({k: x.clone() for k, x in run(lent, given).items()} for _ in range(3))
        before = dict(module.named_buffers())
        paths = [path for path, now in lent.named_buffers() if not same_values(now, before[path])]
    graph: Any = module.inlined_graph
    paths += [node.s("name") for node in graph.findAllNodes("prim::SetAttr")]
    if not all(agree(first, results) for results in later):
        raise ModelError(
            f"forward changes {listing(map(repr, dict.fromkeys(paths))) or 'an attribute'} and "
            "reads it again, and that can't be carried for TorchScript. Compile the Python "
            f"module, or a torch.export archive of it, {AFRESH}"
        )
    return bool(paths)
