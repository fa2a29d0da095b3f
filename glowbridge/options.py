"""What the user asked for, parsed. Each stage takes only its own part."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from numpy.typing import ArrayLike

from glowbridge.bundle.text import Role, Side
from glowbridge.targets import Optimize, Target

Layout = Literal["nhwc"]
Split = Literal["characters", "words"]
QuantizeMode = Literal["int8", "weights"]
Calibration = Path | Mapping[str, ArrayLike]  # each input's samples, along a first axis
DEFAULT_CAPACITY = 1024
ALL_LAYERS = "all"  # as the value of `--carry-state`


@dataclass(frozen=True)
class InputShape:
    """The value of one `--shape` flag."""

    dims: tuple[int, ...]
    dtype: str | None = None


@dataclass(frozen=True)
class QuantizeOptions:
    """How to quantize the model once it is normalized."""

    mode: QuantizeMode
    calibration: Calibration | None = None
    keep_float: tuple[str, ...] = ()
    int8_io: bool = False
    accept_accuracy_loss: bool = False


@dataclass(frozen=True)
class ModelOptions:
    """How to read the model: these change what the bundle computes."""

    shapes: Mapping[str, InputShape] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    constants: Mapping[str, ArrayLike] = field(default_factory=dict)
    state_pairs: Mapping[str, str] = field(default_factory=dict)  # input name -> output name
    lift_state: bool = True  # False makes every call start afresh
    # The recurrent layers whose state is lifted. None picks those that run along time.
    carry_state: tuple[str, ...] | None = None
    # Each tensor's time axis, as running the model showed it. None leaves that to the graph, and
    # an empty mapping says that steps don't equal one long run.
    time_axes: Mapping[str, int] | None = None
    capacity: int | None = None  # of a decoder's cache, in tokens
    layout: Layout | None = None  # None keeps the model's
    signature: str | None = None  # the entry point of a TensorFlow Lite model
    # Where to cut the model; empty keeps its own ends.
    input_tensors: tuple[str, ...] = ()
    output_tensors: tuple[str, ...] = ()
    quantize: QuantizeOptions | None = None
    # These run the user's code, so a bundle never records them.
    module: str | None = None  # FILE.py:Class or package.module:callable
    module_arguments: Mapping[str, Any] = field(default_factory=dict)
    trust_pickle: bool = False


@dataclass(frozen=True)
class GlowOptions:
    """How to run Glow's model-compiler."""

    program: Path | None = None  # None looks for it
    arguments: tuple[str, ...] = ()
    timeout: float | None = None  # in seconds; None scales it to the model
    keep_onnx: bool = False


@dataclass(frozen=True)
class TextOptions:
    """How a bundle takes and gives text."""

    tokenizer: Path
    split: Split | None = None  # how a plain vocabulary reads a text
    unknown_token: str | None = None
    start_token: str | None = None
    end_token: str | None = None  # an empty one turns a generator's stop token off
    pad_token: str | None = None
    pad: Side | Literal["none"] | None = None
    truncate: Side | None = None
    inputs: Mapping[str, Role] = field(default_factory=dict)
    encoder: Path | None = None  # the bundle that feeds this one, in a translator


@dataclass(frozen=True)
class Interface:
    """What the flags of Glow's model-compiler can change about a bundle's C interface."""

    entry: str | None = None  # the entry point, where it isn't named like the files
    dynamic: bool = False  # whether a table describes the regions at run time
    carries_state: bool = False  # whether the entry point is a step


@dataclass(frozen=True)
class BuildOptions:
    """How to build the object: these leave the results as they are."""

    name: str  # a C identifier
    target: Target
    optimize: Optimize = "speed"
    cc: str | None = None
    glow: GlowOptions | None = None  # None selects the built-in back end
    interface: Interface = field(default_factory=Interface)
    emit_source: bool = False

    @property
    def run_symbol(self) -> str:
        """The function that computes the outputs and leaves the state as it is."""
        if self.interface.carries_state:
            return f"{self.name}_run"
        return self.interface.entry or self.name
