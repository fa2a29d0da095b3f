"""Finds a module's state by calling it a few times, and seeing what changes and what is read."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch

from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.borrowing import borrowed
from glowbridge.frontend.pytorch.state.carried import NUMBER_TYPES, ModuleState, Tensors, Variable
from glowbridge.frontend.pytorch.state.places import Place, has_attributes, is_array
from glowbridge.frontend.pytorch.state.snapshot import Leaf, Snapshot, Value

Forward = Callable[[torch.nn.Module, Tensors], Tensors]
AFRESH = "or pass --no-state to start every call from the module as it is now"


def agree(one: Tensors, other: Tensors) -> bool:
    """Whether two calls gave the same results, but for rounding."""
    return one.keys() == other.keys() and all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and torch.allclose(a, b, 1e-5, 1e-7, equal_nan=True)
        for a, b in zip(one.values(), other.values(), strict=True)
    )


class Discovery:
    """The constructor calls the module on `inputs`, two sets that it takes."""

    def __init__(
        self, module: torch.nn.Module, saved: Snapshot, forward: Forward, inputs: Sequence[Tensors]
    ) -> None:
        self._module, self._saved, self._forward, self._inputs = module, saved, forward, inputs
        self._firsts: list[Tensors] = []  # the results of a first call, for each set of inputs
        after, changed = [], set()
        for given in inputs:
            with borrowed(module, saved) as lent:
                start = saved.values()
                self._firsts.append(_copies(forward(lent, given)))
                after.append(saved.values())
            for place in start.keys() | after[-1].keys():
                if not self._at(start, place).is_untouched(self._at(after[-1], place)):
                    changed.add(place)
        self.changed = [place for place in {**after[0], **after[1], **start} if place in changed]
        # Each place's values before a first call, and after one on the second set of inputs.
        self._start = {place: self._at(start, place) for place in self.changed}
        self._other = {place: self._at(after[1], place) for place in self.changed}
        saved.forget_unchanged_parameters()

    def is_repeatable(self) -> bool:
        with borrowed(self._module, self._saved) as lent:
            return agree(self._forward(lent, self._inputs[1]), self._firsts[1])

    def state(self, taken: Collection[str]) -> ModuleState:
        """The state, under names that aren't `taken`. Raises if some of it can't be carried."""
        unread = self._unread(self.changed) if self.changed else []
        history = self._history([place for place in self.changed if place not in unread])
        aliases = defaultdict(list)
        for place, values in history.items():
            is_shared = not isinstance(values[0].item, bool | int | float | str | None)
            aliases[tuple(id(value.item) for value in values) if is_shared else place].append(place)
        variables, resets = [], Tensors()
        for places in aliases.values():
            place, names = places[0], {}
            later = history[place][0]
            for index in _varying_leaves(place, history[place], self._other[place]):
                names[index] = _free_name(place.path + later.keys[index], {*taken, *resets})
                resets[names[index]] = _reset_value(self._start[place], later, index)
            variables.append(Variable(places, later, names))
        state = ModuleState(variables, resets)
        if not variables or self._acts_as_first_call(state):
            return state if resets else ModuleState()
        self._refuse_first_call_that_cannot_be_selected(state)
        started = _free_name("started", {*taken, *resets})
        return replace(state, resets={**resets, started: torch.tensor(False)}, started=started)

    def _at(self, values: dict[Place, Value], place: Place) -> Value:
        return values.get(place) or self._saved.value()

    def _history(self, places: Sequence[Place]) -> dict[Place, list[Value]]:
        """The places' values after each of three consecutive calls."""
        history: dict[Place, list[Value]] = {place: [] for place in places}
        with borrowed(self._module, self._saved):
            for given in (*self._inputs, self._inputs[0]) if places else ():
                self._forward(self._module, given)
                for place, values in history.items():
                    values.append(self._saved.value(place.get()))
        return history

    def _unread(self, places: Sequence[Place]) -> list[Place]:
        """Those of `places` that a call only writes to, such as a log."""
        expected = self._second_call({})

        def search(some: Sequence[Place]) -> list[Place]:
            # A `_WriteOnly` can't notice `hasattr` or `is None`, which the first value shows.
            trials = [{p: _WriteOnly() for p in some}, {p: self._start[p].item for p in some}]
            with suppress(Exception):  # Reading a `_WriteOnly` raises any kind of error.
                if all(agree(self._second_call(trial), expected) for trial in trials):
                    return list(some)
            half = len(some) // 2
            return [*search(some[:half]), *search(some[half:])] if half else []

        return search(places)

    def _second_call(self, replaced: Mapping[Place, object]) -> Tensors:
        with borrowed(self._module, self._saved):
            self._forward(self._module, self._inputs[0])
            for place, item in replaced.items():
                place.set(item)
            return _copies(self._forward(self._module, self._inputs[1]))

    def _acts_as_first_call(self, state: ModuleState) -> bool:
        """Whether a later call from the reset values gives what the first call does."""
        with suppress(Exception):  # The reset values are only a guess.
            return all(
                all(map(agree, *(self._call(state, given, first) for first in (True, False))))
                for given in self._inputs
            )
        return False

    def _call(self, state: ModuleState, given: Tensors, first: bool) -> tuple[Tensors, ...]:
        flagged = replace(state, started="")
        with borrowed(self._module, self._saved):
            values = {**state.resets, "": torch.tensor(not first)}
            found = flagged.call(lambda: self._forward(self._module, given), values)
            return tuple(map(_copies, found))

    def _refuse_first_call_that_cannot_be_selected(self, state: ModuleState) -> None:
        for variable in state.variables:
            for leaf in variable.later.leaves:
                if has_attributes(leaf.item) and not is_array(leaf.item):
                    raise _cannot_carry(variable.places[0], _holds(leaf))
        first, later = self._firsts[0], self._second_call({})
        if [x.shape for x in first.values()] != [x.shape for x in later.values()]:
            cause = "the first call's results have other shapes than later ones"
            remedy = "Give it its final shape in __init__"
            raise _cannot_carry(state.variables[0].places[0], (cause, remedy))


class _WriteOnly:
    """Takes the place of a value, and fails if anything but adding to it is tried."""

    def append(self, *_: object) -> None: ...

    add = extend = update = clear = __setitem__ = append

    def __iadd__(self, _: object) -> Self:
        return self

    def __bool__(self) -> bool:
        raise TypeError("the value is read")

    def __eq__(self, _: object) -> bool:
        raise TypeError("the value is read")


def _varying_leaves(place: Place, calls: Sequence[Value], other: Value) -> list[int]:
    """The leaves that later calls write, or that depend on the first call's inputs."""
    later = calls[0]
    if any(_layout(value) != _layout(later) for value in (*calls, other)):
        cause = (
            "its length, shape or type differs from call to call, and a bundle's memory is fixed"
        )
        raise _cannot_carry(place, (cause, "Give it its full size in __init__"))
    varying = []
    for index, leaf in enumerate(later.leaves):
        is_written = not all(leaf.is_untouched(value.leaves[index]) for value in calls)
        if is_written or (_can_carry(leaf) and not leaf.equals(other.leaves[index])):
            if not _can_carry(leaf):
                raise _cannot_carry(place, _holds(leaf))
            varying.append(index)
    return varying


def _can_carry(leaf: Leaf) -> bool:
    return isinstance(leaf.item, torch.Tensor) or type(leaf.item) in NUMBER_TYPES


def _layout(value: Value) -> object:
    kinds = [
        (leaf.content.shape, leaf.content.dtype) if is_array(leaf.content) else type(leaf.content)
        for leaf in value.leaves
    ]
    return value.structure, kinds


def _reset_value(start: Value, later: Value, index: int) -> torch.Tensor:
    """The leaf's value in the module as given, or zeros where it has none yet, as for None."""
    content: Any = later.leaves[index].content
    zeros = torch.zeros_like(torch.as_tensor(content, dtype=NUMBER_TYPES.get(type(content))))
    if start.structure == later.structure and _can_carry(start.leaves[index]):
        with suppress(RuntimeError):  # Its shape doesn't broadcast to the later one.
            return zeros.copy_(torch.as_tensor(start.leaves[index].content, dtype=zeros.dtype))
    return zeros


def _holds(leaf: Leaf) -> tuple[str, str]:
    cause = f"it holds a value of type {type(leaf.item).__name__}, and state is tensors or numbers"
    return cause, "Keep it in a tensor"


def _cannot_carry(place: Place, why: tuple[str, str]) -> ModelError:
    cause, remedy = why
    return ModelError(
        f"forward changes {place.path!r} and reads it again, but a bundle can't carry it: "
        f"{cause}. {remedy}, {AFRESH}"
    )


def _free_name(name: str, taken: Collection[str]) -> str:
    while name in taken or f"{name}_out" in taken:
        name += "_state"
    return name


def _copies(tensors: Tensors) -> Tensors:
    """A result may be a view of the module's state, which later calls change."""
    return {name: tensor.clone() for name, tensor in tensors.items()}
