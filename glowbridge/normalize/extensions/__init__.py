"""Decomposes operators from outside ONNX's main set into standard ones.

Published models carry them: ONNX Runtime's optimizer and quantizer write `com.microsoft` operators,
and scikit-learn's exporter `ai.onnx.ml` ones. Importing a module registers its decompositions.
"""

from glowbridge.normalize.extensions import (  # noqa: F401
    block_quantized,
    fused,
    ml_models,
    ml_svm,
    onnx_ml,
    quantized,
    transformers,
)
from glowbridge.normalize.extensions.recurrent import DYNAMIC_LSTM_NOTICE
from glowbridge.normalize.extensions.registry import decompose, is_extension

__all__ = ["DYNAMIC_LSTM_NOTICE", "decompose", "is_extension"]
