"""The C++ spelling of element types and literals, for all generated code."""

import math

import numpy as np

from glowbridge.backends.builtin.ir.views import BOOL, DOUBLE, FLOAT, HALF, DType
from glowbridge.graph.lengths import Extent

LINE_WIDTH = 100  # of generated code

# These are all the element types that the back end supports.
C_TYPES: dict[DType, str] = {
    FLOAT: "float",
    DOUBLE: "double",
    HALF: "gb::Half",
    BOOL: "bool",
    **{
        np.dtype(f"{kind}{bits}"): f"{kind}{bits}_t"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}


def literal(value: float, dtype: DType) -> str:
    """Returns a C++ expression of this type with exactly this value."""
    assert not isinstance(value, Extent), value
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype == DOUBLE:
        digits = repr(float(value)) if math.isfinite(value) else literal(value, FLOAT)
        return f"double{{{digits}}}"
    if dtype != FLOAT:
        number = int(value)
        # The digits of the extremes alone would not fit a signed literal.
        digits = f"{number + 1} - 1" if number == -(2**63) else f"{number}{'u' * (number >= 2**63)}"
        return f"{C_TYPES[dtype]}{{{digits}}}"
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isnan(single):
        return "gb::kNan"
    text = "gb::kInfinity" if math.isinf(single) else f"{abs(single)!s}f"
    return f"(-{text})" if np.signbit(single) else text
