"""The seeded generator behind the random operators, stated in NumPy for the references.

It is counter-based: an element's bits are a hash of the seed, its layer's stream and its own index.
So they depend neither on the order of evaluation nor on the bound of a run-time length.
`normalize/random_operators.py` builds the same generator from ONNX operators for the bundle, and
shares only the constants with this module.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from glowbridge.core.arrays import Array, Arrays

# These are the constants of SplitMix64: its increment, and the shift and factor of each round.
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
STEP_FACTOR = 0x5851F42D4C957F2D  # Each step of a stateful bundle adds this to the seed.
PRECISION = 24  # A float32 holds this many random bits exactly.
CALL_SEED = "glowbridge.seed"  # A module that runs as the reference gets its seed under this name.


@dataclass(frozen=True)
class Draw:
    """One random layer: the number that tells it from the others, and its output's layout."""

    stream: int
    shape: tuple[int, ...]
    element_type: int  # as ONNX numbers them


@dataclass(frozen=True)
class Noise:
    """The inputs that normalize adds to a model with random layers."""

    seed: str
    draws: Mapping[str, Draw]  # by the name of the layer's output in the user's model
    # In a stateful network, this state input and its output count the steps.
    step: tuple[str, str] | None = None

    def seed_of(self, arrays: Arrays) -> int:
        """Returns the seed of the call that has these inputs."""
        step = arrays.get(self.step[0], 0) if self.step else 0
        return int(arrays.get(self.seed, 0)) + STEP_FACTOR * int(step)


def uniform(seed: int, stream: int, shape: Sequence[int]) -> Array:
    """Returns values from 0 up to, but not including, 1."""
    return np.asarray((_bits(seed, stream, shape) >> (64 - PRECISION)) / 2**PRECISION)


def normal(seed: int, stream: int, shape: Sequence[int]) -> Array:
    """Returns standard normal values, by the Box-Muller transform."""
    turns = _bits(seed, stream, shape) % 2**PRECISION / 2**PRECISION
    radius = np.sqrt(-2 * np.log(1 - uniform(seed, stream, shape)))
    return np.asarray(radius * np.cos(2 * np.pi * turns))


def _bits(seed: int, stream: int, shape: Sequence[int]) -> Array:
    """Each index, axis by axis, picks the output of a SplitMix64 that seeds the next one."""
    state = _split_mix(np.array([seed % 2**64], np.uint64), np.array([0], np.uint64))
    state = _split_mix(state, np.array([stream], np.uint64))
    for length in shape:
        state = _split_mix(state[..., None], np.arange(length, dtype=np.uint64))
    return np.asarray(state[0])


def _split_mix(state: Array, index: Array) -> Array:
    """Returns output number `index` of the SplitMix64 generator that starts from `state`."""
    bits = state + (index + 1) * np.uint64(INCREMENT)
    for shift, factor in ROUNDS:
        bits = (bits ^ (bits >> shift)) * np.uint64(factor)
    return np.asarray(bits)
