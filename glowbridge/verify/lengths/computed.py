"""Finds what the lengths that a model computes from its data, such as a count of boxes, should be.

That tells a wrong bundle from two things that are no fault: an input on which such a length leaves
its bounds, and one on which rounding alone can change it.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import InputError
from glowbridge.graph.cleanup import remove_dead_nodes
from glowbridge.graph.lengths import Extent, Length, lengths_in, lowest
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.network import Network, is_open, shape_of
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.graph.values import name_of
from glowbridge.runtime import Bundle
from glowbridge.runtime.runner import ComputedLengthError
from glowbridge.verify.comparison.noise import NoiseEstimator
from glowbridge.verify.comparison.tolerance import PER_ELEMENT_MARGIN
from glowbridge.verify.references.engines import open_normalized
from glowbridge.verify.references.loading import Reference

_TRIALS = 12  # Noise flips a tie in about half of them.


class ComputedLengths:
    """Runs the part of the normalized model that computes lengths, but only once a call fails."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        # The filled part of a cache can't leave its bounds, and no rounding decides its size.
        filled = {(0, state.cache.capacity) for state in loaded.network.states if state.cache}
        axes = defining_axes(loaded.network)
        self._axes = [x for x in axes if (lowest(x[-1]), int(x[-1])) not in filled]

    def require_room(self, bundle: Bundle, arrays: Arrays) -> None:
        """Raise `RunError` if the bundle rightly has no room for these inputs.

        Where only the user bounds a length, the reference's work has no limit, so this comes first.
        """
        lengths = lengths_in(bound for _, _, bound in self._axes)
        try:
            if any(length.name in self._loaded.options.dims for length in lengths):
                bundle.run(arrays)
        except InputError as error:  # If it has no excuse, the comparison that follows reports it.
            if isinstance(error, ComputedLengthError) and (excuse := self.excuse(error, arrays)):
                raise RunError(excuse) from error

    def excuse(self, error: Exception, arrays: Arrays) -> str | None:
        """Say why a call's error is no fault, if it isn't. The bundle's outputs have no say."""
        with suppress(RunError):
            sizes = self._sizes(arrays) if self._axes else []
            pairs = zip(sizes, (bound for _, _, bound in self._axes), strict=True)
            fits = all(lowest(bound) <= size <= bound for size, bound in pairs)
            if isinstance(error, ComputedLengthError) and not fits:
                return str(error)
            trials = (self._sizes(arrays, PER_ELEMENT_MARGIN) for _ in range(_TRIALS))
            if sizes and any(trial != sizes for trial in trials):
                return "rounding alone changes a length that the model computes"
        return None

    def _sizes(self, arrays: Arrays, noise_level: float = 0) -> list[int]:
        noise, reference = self._probe
        outputs = noise.run(reference, arrays, perturbed=noise_level)
        return [outputs[name].shape[axis] for name, axis, _ in self._axes]

    @cached_property
    def _probe(self) -> tuple[NoiseEstimator, Reference]:
        own = self._loaded.network
        network = replace(own, model=own.model.clone(), states=(), entry_points={})
        graph, names = network.model.graph, {name for name, _, _ in self._axes}
        graph.outputs.clear()
        graph.outputs.extend([v for node in graph for v in node.outputs if v.name in names])
        remove_dead_nodes(graph)
        session = open_normalized(network, self._loaded.engine)
        reference = Reference("the normalized model", session.run)
        return NoiseEstimator(replace(self._loaded, network=network)), reference


def defining_axes(network: Network) -> list[tuple[str, int, int]]:
    """Return the tensor, the axis and the size in which each computed length first appears."""
    seen = set[Length]()
    found: list[tuple[str, int, int]] = []
    for value in (v for node in network.model.graph for v in node.outputs if is_open(v)):
        for axis, size in enumerate(shape_of(value)):
            if isinstance(size, Extent) and any(n.is_computed for n in size.lengths - seen):
                seen |= size.lengths
                found.append((name_of(value), axis, size))
    return found
