"""Names the outputs that hold the next state of an LSTM with `proj_size`.

Its ONNX translation hides which output continues which input, so the name has to show the pair.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class LstmStateTracker(TorchFunctionMode):
    """Watches one eager call, to see which results are the next values of which inputs."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        # Tensors hash by identity.
        self._origins = {tensor: name for name, tensor in inputs.items()}
        self._inputs = inputs

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.lstm, torch.ops.aten.lstm.input) and result[1].shape != result[2].shape:
            for before, after in zip(args[1], result[1:], strict=False):
                if before in self._origins:
                    self._origins[after] = self._origins.pop(before)
        return result

    def rename(self, outputs: Mapping[str, torch.Tensor]) -> list[str]:
        """Returns the outputs' names, with `hx_0_out` for an unnamed one that continues `hx_0`."""
        names = list(outputs)
        for position, tensor in enumerate(outputs.values()):
            origin = self._origins.get(tensor)
            is_state = origin is not None and tensor is not self._inputs[origin]
            is_free = f"{origin}_out" not in (*names, *self._inputs)
            if is_state and is_free and names[position] == f"output_{position}":
                names[position] = f"{origin}_out"
        return names
