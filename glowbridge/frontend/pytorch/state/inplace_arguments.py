"""Finds the arguments that `forward` updates in place. Each becomes state of the bundle."""

from collections.abc import Mapping
from contextlib import suppress
from inspect import BoundArguments

import torch

from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.eval_mode import eval_mode
from glowbridge.frontend.pytorch.forward_signature import ExampleCall, name_outputs
from glowbridge.frontend.pytorch.state.discovery import outputs_match
from glowbridge.frontend.pytorch.state.leaves import NO_STATE_HINT
from glowbridge.frontend.pytorch.state.module_state import Tensors
from glowbridge.frontend.pytorch.state.snapshot import Snapshot, Value


class ArgumentTracker:
    """Calls a module on copies of the given tensors, and records which arguments it changes."""

    def __init__(self, module: torch.nn.Module, saved: Snapshot, call: ExampleCall) -> None:
        self.module, self.saved, self.call = module, saved, call
        # Each argument that is updated in place, with its position among the results if returned.
        self.updated: dict[str, int | None] = {}
        self._rebuilt: set[str] = set()  # the parameters whose lists or dicts a call changes

    def __call__(self, module: torch.nn.Module, given: Tensors) -> Tensors:
        arguments = self.call.arguments(tensor.clone() for tensor in given.values())
        before = {name: self.saved.value(x) for name, x in self.call.tensors_in(arguments).items()}
        layouts = self._layouts(arguments)
        results = self._results(module, arguments)
        self._rebuilt |= {k for k, now in self._layouts(arguments).items() if now != layouts[k]}
        for name, tensor in self.call.tensors_in(arguments).items():
            old = given.get(name)
            if old is None or (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
                continue
            if not before[name].is_untouched(self.saved.value(tensor)):
                positions = (at for at, result in enumerate(results.values()) if result is tensor)
                self.updated[name] = next(positions, None)
        return results

    def output_names(self, results: list[str]) -> dict[str, str]:
        """Maps each updated argument to the result that returns it, or to a new output name."""
        names: dict[str, str] = {}
        for name in filter(self.updated.__contains__, self.call.inputs):
            new = f"{name}_out"
            while new in (*results, *self.call.inputs, *names.values()):
                new += "_out"
            position = self.updated[name]
            names[name] = new if position is None else results[position]
        return names

    def refuse_growing_arguments(self, given: Tensors) -> None:
        """Raises if `forward` changes a list or dict argument so as to affect the next call."""
        if not self._rebuilt:
            return
        results = []
        for is_reused in (True, False):
            with suppress(Exception), eval_mode(self.module, self.saved) as net:
                arguments = self.call.arguments(tensor.clone() for tensor in given.values())
                self._results(net, arguments)
                if not is_reused:
                    after = self.call.tensors_in(arguments)
                    kept = (after[k] if k in self.updated else given[k] for k in given)
                    arguments = self.call.arguments(tensor.clone() for tensor in kept)
                results.append({k: x.clone() for k, x in self._results(net, arguments).items()})
        if len(results) == 2 and not outputs_match(*results):
            raise ModelError(
                f"forward changes its argument {min(self._rebuilt)!r} and reads it again, but a "
                "bundle can't carry it: only tensors that keep their shapes can be state. Pass it "
                f"as such tensors, {NO_STATE_HINT}"
            )

    def _results(self, module: torch.nn.Module, arguments: BoundArguments) -> Tensors:
        return name_outputs(module(*arguments.args, **arguments.kwargs), self.call.inputs)

    def _layouts(self, arguments: BoundArguments) -> Mapping[str, object]:
        return {name: _layout(self.saved.value(x)) for name, x in arguments.arguments.items()}


def _layout(value: Value) -> object:
    items = (leaf.item for leaf in value.leaves)
    return value.structure, [x.shape if isinstance(x, torch.Tensor) else id(x) for x in items]
