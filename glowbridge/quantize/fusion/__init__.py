"""QDQ fusion: turns float layers between DequantizeLinear and QuantizeLinear into integer ones.

The built-in back end runs it before lowering, and verification builds its integer reference from
the same result. `rewriter.py` drives it, and `graph/integer_layers.py` defines the layers.
"""

from glowbridge.quantize.fusion.float_layers import wholly_float
from glowbridge.quantize.fusion.rewriter import fuse_qdq

__all__ = ["fuse_qdq", "wholly_float"]
