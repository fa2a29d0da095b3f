"""Defines `Source`, the front end's result: the user's model as ONNX, and ways to run the original.

Normalize reads the ONNX model, and verification runs the original as its reference.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.state_marks import marked_pairs
from glowbridge.options import Bounds, ModelOptions, TextOptions


@dataclass(frozen=True)
class InnerTensors:
    """Gives access to a model's intermediate tensors, where its own framework can show them."""

    names: frozenset[str]
    # Takes the inputs, and values for some of `names` that later layers read instead of the
    # computed ones. Returns the outputs, and what the model computes for those tensors.
    run_injected: Callable[[Arrays, Arrays], dict[str, Array]]


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. `proto` is never changed, since verification relies on it."""

    proto: onnx.ModelProto
    name: str  # the file's stem, the graph's name or the module's class
    kind: Literal["onnx", "pytorch", "tensorflow"]
    examples: Arrays = field(default_factory=dict)
    # Runs a model that wasn't given as ONNX in its own framework, on tensors named as in `proto`.
    # A PyTorch module gets its own default, or else None, for an input that is missing.
    run_original: Callable[[Arrays], dict[str, Array]] | None = None
    # For a module that changes as it runs, this makes consecutive calls from its initial state. The
    # mapping gives each state input the output that feeds it.
    run_calls: Callable[[Sequence[Arrays], Mapping[str, str]], Sequence[Arrays]] | None = None
    # If `run_original` has float layers in place of recurrent ones that round their input and
    # state, this runs the model with those that round. Its second argument makes them round
    # differently, which shows how much the rounding matters.
    run_rounded: Callable[[Arrays, bool], dict[str, Array]] | None = None
    notices: tuple[str, ...] = ()
    # The inputs that `--input-tensor` or `--output-tensor` cut away. Flags may still name them, to
    # give the shapes at the cut.
    dropped_inputs: frozenset[str] = frozenset()
    # Where `proto` is one step of a decoder, runs the original on a whole sequence.
    run_sequence: Callable[[Arrays], dict[str, Array]] | None = None
    text: TextOptions | None = None  # the tokenizer that came with the model
    labels: tuple[str, ...] = ()  # the names of a classifier's classes
    # The sizes that the model's folder gives its named dimensions, in place of `--dim`.
    dims: Mapping[str, int | Bounds] = field(default_factory=dict)
    # The special tokens that a module's configuration names, under Hugging Face's keys, and the
    # dict of its `generation_config`.
    config: Mapping[str, object] = field(default_factory=dict)
    # For a PyTorch module, the `FILE:LINE` that each layer came from. It is only for messages.
    source_lines: Mapping[str, str] = field(default_factory=dict)
    inner_tensors: InnerTensors | None = None
    uncut: "Source | None" = None  # the whole model, where `proto` is a part of it
    description: str = "the model as given"  # what reports call `proto`

    def with_line(self, blocker: Blocker) -> Blocker:
        """Adds the user's source line to a blocker, if it is about a layer whose line is known."""
        found = re.match(r"layer '([^']*)'", blocker.subject)
        name = found[1] if found else ""
        while name and name not in self.source_lines:  # A part of a layer is named `LAYER/PART`.
            name = name.rpartition("/")[0]
        if not name:
            return blocker
        return replace(blocker, subject=f"{blocker.subject} at {self.source_lines[name]}")

    @contextmanager
    def naming_lines(self) -> Iterator[None]:
        """Adds source lines to the blockers that are raised inside it."""
        try:
            yield
        except BlockedError as error:
            error.blockers = tuple(map(self.with_line, error.blockers))
            raise

    def with_shape_named(self, options: ModelOptions) -> ModelOptions:
        """Returns the options with the name of the model's one input on a `--shape` without one."""
        graph = (self.uncut or self).proto.graph
        others = {*(tensor.name for tensor in graph.initializer), *marked_pairs(graph)}
        return options.with_shape_named([x.name for x in graph.input if x.name not in others])

    def without_dropped(self, options: ModelOptions) -> ModelOptions:
        """Returns the options without the shapes and constants of the inputs that were cut away."""
        gone = self.dropped_inputs
        return replace(
            options,
            shapes={name: shape for name, shape in options.shapes.items() if name not in gone},
            constants={name: item for name, item in options.constants.items() if name not in gone},
        )
