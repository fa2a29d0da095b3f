"""The network while the passes work on it."""

from dataclasses import dataclass, field

import onnx_ir as ir

from glowbridge.graph.network import State
from glowbridge.options import ModelOptions


@dataclass
class PassContext:
    """Passes edit `graph` in place and add what they learn to the other fields."""

    graph: ir.Graph
    options: ModelOptions
    notices: list[str] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    # The state inputs for which the graph shows that the paired output is their next value.
    proven_states: set[str] = field(default_factory=set)
    stream_axes: dict[str, int] = field(default_factory=dict)  # empty unless streamable
    allows_short_steps: bool = False
    unlifted_layers: dict[str, int] = field(default_factory=dict)
    channels_last: set[str] = field(default_factory=set)
    repaired: bool = False
    undeclared_state: dict[tuple[str, int], str] = field(default_factory=dict)


@dataclass
class RepairContext:
    """Repairs edit `model` in place, and record here what later passes need of what they remove."""

    model: ir.Model
    options: ModelOptions
    notices: list[str] = field(default_factory=list)
    # The names under which recurrent layers read state that nothing declared, by layer and operand.
    undeclared_state: dict[tuple[str, int], str] = field(default_factory=dict)
    annotations: dict[str, ir.Shape] = field(default_factory=dict)  # as the model wrote them
