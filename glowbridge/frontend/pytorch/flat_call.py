"""Presents a module's `forward` as a pure function from named tensors to named tensors.

The module's state becomes extra inputs and outputs. The exporter and the eager reference both call
the module this way, so they agree on every name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from glowbridge.frontend.pytorch.forward_signature import ExampleCall, name_outputs
from glowbridge.frontend.pytorch.state.module_state import ModuleState, Tensors


@dataclass(frozen=True)
class FlatCall:
    """The names of a module's inputs, outputs and state, and the means to call it by them."""

    call: ExampleCall
    result_names: Sequence[str]  # the names of the tensors that `forward` returns
    # For each argument that `forward` updates in place, the output that has its new value.
    updated: Mapping[str, str] = field(default_factory=dict)
    state: ModuleState = field(default_factory=ModuleState)

    @property
    def inputs(self) -> Tensors:
        """The example arguments, followed by the module's own state at its reset values."""
        return self.call.inputs | self.state.resets

    @property
    def pairs(self) -> dict[str, str]:
        """Maps each state input to the output that holds its next value."""
        return {**self.updated, **{name: f"{name}_out" for name in self.state.resets}}

    @property
    def output_names(self) -> list[str]:
        return list(dict.fromkeys([*self.result_names, *self.pairs.values()]))

    def forward(self, module: torch.nn.Module, given: Mapping[str, torch.Tensor]) -> Tensors:
        """Calls the module in its current state. An argument that isn't given takes its default."""
        tensors = {k: x.clone() if k in self.updated else x for k, x in given.items()}
        arguments = self.call.arguments(map(tensors.get, self.call.inputs))
        results = name_outputs(module(*arguments.args, **arguments.kwargs), self.call.inputs)
        after = self.call.tensors_in(arguments) if self.updated else {}
        outputs = dict(zip(self.result_names, results.values(), strict=True))
        return outputs | {out: after[name] for name, out in self.updated.items() if name in after}

    def with_state(self, module: torch.nn.Module, given: Tensors, *, tracing: bool) -> Tensors:
        """Calls the module from the state in `given`. Missing state takes its reset value."""
        values = {name: given.get(name, reset) for name, reset in self.state.resets.items()}
        call = self.state.trace if tracing else self.state.call
        outputs, after = call(lambda: self.forward(module, given), values)
        return outputs | {f"{name}_out": after[name] for name in values}
