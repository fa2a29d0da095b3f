"""One short rule for each ONNX operator. Importing a module here registers its rules."""

from glowbridge.backends.glow.rules import (  # noqa: F401
    convolution,
    elementwise,
    indexing,
    movement,
    normalization,
    pooling,
    products,
    reduction,
    resize,
)
from glowbridge.backends.glow.rules.layer import RULES, Guard, Layer, read

__all__ = ["RULES", "Guard", "Layer", "read"]
