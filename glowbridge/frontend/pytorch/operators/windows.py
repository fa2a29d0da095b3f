"""Has PyTorch itself compute its window functions, whose arguments are constants.

The exporters lack most of them, and ONNX's `HammingWindow` has other coefficients than PyTorch's.
"""

from typing import Any

import numpy as np
import torch

from glowbridge.core.errors import ModelError

WINDOWS = tuple(f"{kind}_window" for kind in ("bartlett", "blackman", "hamming", "hann", "kaiser"))


def compute_window(name: str, arguments: tuple[Any, ...], dtype: torch.dtype | None) -> np.ndarray:
    if not all(isinstance(argument, int | float) for argument in arguments):
        raise ModelError(
            f"the arguments of torch.{name} aren't constants. Make the window in __init__, and "
            "keep it with register_buffer"
        )
    window: np.ndarray = getattr(torch, name)(*arguments, dtype=dtype).numpy()
    return window
