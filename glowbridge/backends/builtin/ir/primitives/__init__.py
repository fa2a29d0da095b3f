"""The primitives: the IR's instructions, to which every ONNX operator is lowered.

A primitive says what to compute; the scheduler chooses the kernel later. Images are channels-last
here: (batch, *spatial, channels).
"""

from glowbridge.backends.builtin.ir.primitives.base import Primitive, Producer
from glowbridge.backends.builtin.ir.primitives.control import (
    Block,
    Branch,
    CheckRange,
    ControlFlow,
    Loop,
    flatten,
    rewrite_blocks,
)
from glowbridge.backends.builtin.ir.primitives.integers import (
    BlockMatMul,
    FindRange,
    GatherColumns,
    IntegerConvolution,
    QuantizeBlocks,
    Requantize,
    RequantizedConvolution,
)
from glowbridge.backends.builtin.ir.primitives.layers import (
    Attention,
    Channelwise,
    Convolution,
    InvertedResidual,
    MatMul,
    Recurrent,
)
from glowbridge.backends.builtin.ir.primitives.signals import (
    AppendHistory,
    Fourier,
    GatherHistory,
    OverlapAdd,
    ReadHistory,
    Spectrogram,
)
from glowbridge.backends.builtin.ir.primitives.special import (
    CallFunction,
    FindTrue,
    NonMaxSuppression,
    RoiAlign,
    Trees,
)
from glowbridge.backends.builtin.ir.primitives.tensors import (
    Lookup,
    Map,
    Reduce,
    Scan,
    Scatter,
    Softmax,
    Sort,
    Standardize,
)

__all__ = [
    "AppendHistory",
    "Attention",
    "Block",
    "BlockMatMul",
    "Branch",
    "CallFunction",
    "Channelwise",
    "CheckRange",
    "ControlFlow",
    "Convolution",
    "FindRange",
    "FindTrue",
    "Fourier",
    "GatherColumns",
    "GatherHistory",
    "IntegerConvolution",
    "InvertedResidual",
    "Lookup",
    "Loop",
    "Map",
    "MatMul",
    "NonMaxSuppression",
    "OverlapAdd",
    "Primitive",
    "Producer",
    "QuantizeBlocks",
    "ReadHistory",
    "Recurrent",
    "Reduce",
    "Requantize",
    "RequantizedConvolution",
    "RoiAlign",
    "Scan",
    "Scatter",
    "Softmax",
    "Sort",
    "Spectrogram",
    "Standardize",
    "Trees",
    "flatten",
    "rewrite_blocks",
]
