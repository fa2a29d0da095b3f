"""What the front end hands on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx

from glowbridge.core.arrays import Array, Arrays
from glowbridge.options import ModelOptions, TextOptions


@dataclass(frozen=True)
class InnerTensors:
    """The tensors inside a model, where its own framework can show them."""

    names: frozenset[str]
    # Takes the inputs, and values for some of `names` that the layers read in place of the model's.
    # Returns the outputs, and what the model makes of those tensors.
    run_holding: Callable[[Arrays, Arrays], dict[str, Array]]


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. Nothing changes `proto`: it is verification's reference."""

    proto: onnx.ModelProto
    name: str  # the file's stem, the graph's name or the module's class
    kind: Literal["onnx", "pytorch", "tensorflow"]
    examples: Arrays = field(default_factory=dict)
    # Runs a model that wasn't given as ONNX in its own framework, on tensors named as in `proto`.
    # A PyTorch module gets its own default, or else None, for an input that is missing.
    run_original: Callable[[Arrays], dict[str, Array]] | None = None
    # For a module that changes as it runs: makes consecutive calls from its initial state, on these
    # inputs, passing each output in the mapping's values to the input in its keys.
    run_calls: Callable[[Sequence[Arrays], Mapping[str, str]], Sequence[Arrays]] | None = None
    notices: tuple[str, ...] = ()
    # Inputs that a cut removed. Flags may name them, to give the shapes at the cut.
    dropped_inputs: frozenset[str] = frozenset()
    # Where `proto` is one step of a decoder, runs the original on a whole sequence.
    run_sequence: Callable[[Arrays], dict[str, Array]] | None = None
    text: TextOptions | None = None  # the tokenizer that came with the model
    # The special tokens that a module's configuration names, under Hugging Face's keys.
    config: Mapping[str, object] = field(default_factory=dict)
    inner_tensors: InnerTensors | None = None
    uncut: "Source | None" = None  # the whole model, where `proto` is a part of it
    description: str = "the model as given"  # what reports call `proto`

    def without_dropped(self, options: ModelOptions) -> ModelOptions:
        """The options that still apply to `proto`."""
        gone = self.dropped_inputs
        return replace(
            options,
            shapes={name: shape for name, shape in options.shapes.items() if name not in gone},
            constants={name: item for name, item in options.constants.items() if name not in gone},
        )
