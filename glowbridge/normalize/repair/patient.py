"""A model under repair."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from glowbridge.options import ModelOptions

_MAX_LISTED = 3


@dataclass
class Patient:
    """Repairs edit `model` in place, and record here what later passes need of what they remove."""

    model: ir.Model
    options: ModelOptions
    notices: list[str] = field(default_factory=list)
    # The names under which recurrent layers read state that nothing declared, by layer and operand.
    undeclared_state: dict[tuple[str, int], str] = field(default_factory=dict)
    annotations: dict[str, ir.Shape] = field(default_factory=dict)  # as the model wrote them


def listing(items: Sequence[str]) -> str:
    """The first few, so that a fault which a model has in every layer makes one short notice."""
    rest = len(items) - _MAX_LISTED
    return ", ".join(items[:_MAX_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
