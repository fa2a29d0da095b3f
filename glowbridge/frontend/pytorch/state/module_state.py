"""Exchanges a module's stateful attributes for named tensors.

The tensors are written into the attributes before a call and read back after it, which makes the
call a pure function that can be exported.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch.utils import _pytree as pytree

from glowbridge.frontend.pytorch.state.references import MISSING, Reference
from glowbridge.frontend.pytorch.state.snapshot import Value, flatten
from glowbridge.frontend.pytorch.state.tracing_mode import StateTracingMode

Tensors = dict[str, torch.Tensor]
NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class StateVariable:
    """An attribute that calls change.

    It may be a tensor, a number, or a nested container of them.
    """

    refs: Sequence[Reference]  # There are several if they alias one object.
    # The attribute after a first call, which fixes its structure. Before that it may be None.
    later: Value
    names: Mapping[int, str]  # the name of each leaf that is state, by its index

    def put(self, values: Mapping[str, torch.Tensor], *, tracing: bool) -> None:
        """Sets the attribute from `values`. When `tracing`, Python numbers stay tensors."""
        leaves = [leaf.item for leaf in self.later.leaves]
        for index, name in self.names.items():
            leaves[index] = values[name] if tracing else _like(leaves[index], values[name])
        item = pytree.tree_unflatten(leaves, self.later.structure)
        for ref in self.refs:
            ref.set(item)

    def take(self, like: Mapping[str, torch.Tensor]) -> Tensors:
        """Reads the attribute as named tensors, with the types of those in `like`."""
        leaves, taken = flatten(self.refs[0].get())[0], {}
        for index, name in self.names.items():
            leaf, dtype = leaves[index][1], like[name].dtype
            is_tensor = isinstance(leaf, torch.Tensor)
            taken[name] = leaf.to(dtype) if is_tensor else torch.scalar_tensor(leaf, dtype=dtype)
        return taken


@dataclass(frozen=True)
class ModuleState:
    """All of a module's stateful attributes, and the reset value of each of their tensors."""

    variables: Sequence[StateVariable] = ()
    resets: Tensors = field(default_factory=dict)
    # The name of a boolean state that is false in the first call. It is needed where no reset value
    # makes a later call behave like the first.
    started: str | None = None

    @property
    def numbers(self) -> list[str]:
        """The names of the states that are Python numbers in the module."""
        return [
            name
            for variable in self.variables
            for index, name in variable.names.items()
            if type(variable.later.leaves[index].item) in NUMBER_TYPES
        ]

    def call(self, forward: Callable[[], Tensors], values: Tensors) -> tuple[Tensors, Tensors]:
        """Calls `forward` from the state `values`, and returns its results and the next state."""
        is_first = self.started is not None and not values[self.started]
        results, after = self._call(forward, None if is_first else values, tracing=False)
        return results, {k: x.expand_as(self.resets[k]) for k, x in after.items()} | self._flag()

    def trace(self, forward: Callable[[], Tensors], values: Tensors) -> tuple[Tensors, Tensors]:
        """Like `call`, but with tensor operations alone, so that an exporter can record it."""
        if self.started is None:
            return self._call(forward, values, tracing=True)
        first = self._call(forward, None, tracing=True)
        later = self._call(forward, values, tracing=True)
        started = values[self.started]
        results, after = pytree.tree_map(lambda a, b: torch.where(started, a, b), later, first)
        return results, after | self._flag()

    def _flag(self) -> Tensors:
        return {self.started: torch.ones((), dtype=torch.bool)} if self.started else {}

    def _call(
        self, forward: Callable[[], Tensors], values: Tensors | None, *, tracing: bool
    ) -> tuple[Tensors, Tensors]:
        """Runs `forward` on copies of the state.

        Without `values`, it starts from the module's own.
        """
        context = StateTracingMode(self.numbers) if tracing and self.variables else nullcontext()
        with self._on_copies(), context as mode:
            if values is not None:
                copies = {name: value.clone() for name, value in values.items()}
                for variable in self.variables:
                    variable.put(copies, tracing=tracing)
                if mode:
                    mode.numbers += [copies[name] for name in self.numbers]
            results = forward()
            taken = (variable.take(self.resets) for variable in self.variables)
            return results, {name: value for part in taken for name, value in part.items()}

    @contextmanager
    def _on_copies(self) -> Iterator[None]:
        before = [(ref, ref.get()) for variable in self.variables for ref in variable.refs]
        copies = {id(x): pytree.tree_map_only(torch.Tensor, _copy, x) for _, x in before}
        try:
            for ref, item in before:
                ref.set(copies[id(item)])
            yield
        finally:
            for ref, item in before:
                ref.set(item)

    def with_plain_attributes(self, module: torch.nn.Module) -> "ModuleState":
        """Turns stateful buffers into plain attributes, since the exporter tracks buffers itself.

        This changes `module`, so call it inside `eval_mode`.
        """
        attribute_dicts = {
            id(store): vars(part)
            for part in module.modules()
            for store in (part._buffers, part._parameters)
        }

        def moved(ref: Reference) -> Reference:
            if ref.owner_id not in attribute_dicts:
                return ref
            attribute = Reference.of(ref.path, attribute_dicts[ref.owner_id], ref.key)
            item = ref.get()
            ref.set(MISSING)
            attribute.set(item.detach() if isinstance(item, torch.Tensor) else item)
            return attribute

        variables = [StateVariable([*map(moved, v.refs)], v.later, v.names) for v in self.variables]
        return ModuleState(variables, self.resets, self.started)


def _like(original: object, tensor: torch.Tensor) -> object:
    """Converts `tensor` to the kind of value that `original` is: a parameter, number or tensor."""
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, requires_grad=False)
    return tensor.item() if type(original) in NUMBER_TYPES else tensor


def _copy(tensor: torch.Tensor) -> object:
    return _like(tensor, tensor.clone())
