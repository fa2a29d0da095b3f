"""A module's state as named tensors: puts them in before a call, and takes them out after it."""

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
    """An attribute that calls change, in the form that it has after the first one."""

    refs: Sequence[Reference]  # several if they hold the same object
    later: Value
    names: Mapping[int, str]  # of the leaves that are state

    def put(self, values: Mapping[str, torch.Tensor], *, tracing: bool) -> None:
        leaves = [leaf.item for leaf in self.later.leaves]
        for index, name in self.names.items():
            leaves[index] = values[name] if tracing else _like(leaves[index], values[name])
        item = pytree.tree_unflatten(leaves, self.later.structure)
        for ref in self.refs:
            ref.set(item)

    def take(self, like: Mapping[str, torch.Tensor]) -> Tensors:
        leaves, taken = flatten(self.refs[0].get())[0], {}
        for index, name in self.names.items():
            leaf, dtype = leaves[index][1], like[name].dtype
            is_tensor = isinstance(leaf, torch.Tensor)
            taken[name] = leaf.to(dtype) if is_tensor else torch.scalar_tensor(leaf, dtype=dtype)
        return taken


@dataclass(frozen=True)
class ModuleState:
    variables: Sequence[StateVariable] = ()
    resets: Tensors = field(default_factory=dict)
    # Where no reset value makes a later call act as the first does, a flag tells the two apart.
    started: str | None = None

    @property
    def numbers(self) -> list[str]:
        """The states that are Python numbers in the module."""
        return [
            name
            for variable in self.variables
            for index, name in variable.names.items()
            if type(variable.later.leaves[index].item) in NUMBER_TYPES
        ]

    def call(self, forward: Callable[[], Tensors], values: Tensors) -> tuple[Tensors, Tensors]:
        """The results of a call from the state `values`, and the next state."""
        is_first = self.started is not None and not values[self.started]
        results, after = self._call(forward, None if is_first else values, tracing=False)
        return results, after | self._flag()

    def trace(self, forward: Callable[[], Tensors], values: Tensors) -> tuple[Tensors, Tensors]:
        """The same with tensor operations alone, for an exporter to record."""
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
        """Without `values`, the call starts from what the module holds."""
        context = StateTracingMode() if tracing and self.variables else nullcontext()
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
        """Make attributes of the buffers that are state, since the exporter tracks buffers itself.

        This changes `module`, so it has to be borrowed.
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
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, requires_grad=False)
    return tensor.item() if type(original) in NUMBER_TYPES else tensor


def _copy(tensor: torch.Tensor) -> object:
    return _like(tensor, tensor.clone())
