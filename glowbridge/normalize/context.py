"""The records that normalize's passes share: `RepairContext` for repair, `PassContext` after it."""

from dataclasses import dataclass, field

import onnx_ir as ir

from glowbridge.graph.entry_points import EntryPoints
from glowbridge.graph.network import State
from glowbridge.graph.noise import Noise
from glowbridge.options import ModelOptions


@dataclass
class PassContext:
    """Passes edit `graph` in place, and record what they learn in the other fields."""

    graph: ir.Graph
    options: ModelOptions
    notices: list[str] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    entry_points: EntryPoints = field(default_factory=dict)
    # The state inputs whose paired output the graph proves to be their next value.
    proven_states: set[str] = field(default_factory=set)
    # The time axis of each input and output. It is empty unless the model streams.
    stream_axes: dict[str, int] = field(default_factory=dict)
    allows_short_steps: bool = False
    unlifted_layers: dict[str, int] = field(default_factory=dict)
    channels_last: set[str] = field(default_factory=set)
    repaired: bool = False
    noise: Noise | None = None
    undeclared_state: dict[tuple[str, int], str] = field(default_factory=dict)


@dataclass
class RepairContext:
    """Repairs edit `model` in place, and record here what later passes need of what they remove."""

    model: ir.Model
    options: ModelOptions
    notices: list[str] = field(default_factory=list)
    # Maps a recurrent layer's name and an input index to the undeclared tensor that it read there.
    undeclared_state: dict[tuple[str, int], str] = field(default_factory=dict)
    # The shapes that the model declared for its intermediate tensors and outputs.
    annotations: dict[str, ir.Shape] = field(default_factory=dict)
