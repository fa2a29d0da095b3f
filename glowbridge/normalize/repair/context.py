"""A model under repair."""

from dataclasses import dataclass, field

import onnx_ir as ir

from glowbridge.options import ModelOptions


@dataclass
class RepairContext:
    """Repairs edit `model` in place, and record here what later passes need of what they remove."""

    model: ir.Model
    options: ModelOptions
    notices: list[str] = field(default_factory=list)
    # The names under which recurrent layers read state that nothing declared, by layer and operand.
    undeclared_state: dict[tuple[str, int], str] = field(default_factory=dict)
    annotations: dict[str, ir.Shape] = field(default_factory=dict)  # as the model wrote them
