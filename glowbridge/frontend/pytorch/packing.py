"""Finds out whether a module packs sequences, and whether a fixed padded length changes its result.

Without `total_length`, `pad_packed_sequence` pads only to the batch's longest sequence. A bundle's
shapes are fixed, so it pads to the length of the tensor that was packed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.eval_mode import eval_mode
from glowbridge.frontend.pytorch.flat_call import FlatCall
from glowbridge.frontend.pytorch.source_lines import calling_line
from glowbridge.frontend.pytorch.state.module_state import Tensors
from glowbridge.frontend.pytorch.state.snapshot import Snapshot


@dataclass(frozen=True)
class Packing:
    is_used: bool = False
    # The outputs that the bundle pads further than the module does.
    longer_outputs: Sequence[str] = ()

    def mode(self) -> AbstractContextManager[object]:
        """The context in which the module gives the bundle's shapes."""
        return FullPadding() if self.longer_outputs else nullcontext()

    def notices(self) -> list[str]:
        return [
            f"output {name!r} is padded to the full length, where pad_packed_sequence stops at "
            "the longest sequence."
            for name in self.longer_outputs
        ]


class FullPadding(TorchFunctionMode):
    """Makes an eager `pad_packed_sequence` pad as the bundle does.

    For probing, `extra` steps of padding are added (None pads as PyTorch does), and `shorten` cuts
    every sequence to one step.
    """

    def __init__(self, extra: int | None = 0, *, shorten: bool = False) -> None:
        super().__init__()
        self._extra, self._shorten = extra, shorten
        self._steps = WeakIdKeyDictionary()  # for each `batch_sizes`, the length that was packed
        self.packs = False
        self.unpacking_line = ""  # where the module last unpacked to the longest sequence

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_pack_padded_sequence":
            x, lengths, batch_first = args
            data, batch_sizes = func(x, lengths.clamp(max=1) if self._shorten else lengths, args[2])
            self.packs, self._steps[batch_sizes] = True, x.shape[int(batch_first)]
            return data, batch_sizes
        if name == "_pad_packed_sequence" and args[1] in self._steps and args[4] == len(args[1]):
            self.unpacking_line = calling_line()
            if self._extra is not None:
                args = (*args[:4], self._steps[args[1]] + self._extra)
        return func(*args, **(kwargs or {}))


def probe_packing(module: torch.nn.Module, saved: Snapshot, flat: FlatCall) -> Packing:
    """Calls the module, and raises if further padding changes any value that it returns."""
    if not any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
        return Packing()
    inputs, random = flat.call.inputs, torch.Generator().manual_seed(0)
    blank = {name: x for name, x in inputs.items() if x.is_floating_point() and not x.any()}
    noise = {name: torch.rand(x.shape, generator=random).to(x) for name, x in blank.items()}

    def run(mode: FullPadding, given: Tensors) -> Tensors:
        # A module fails here if it combines the result with a tensor of another length.
        with suppress(Exception), eval_mode(module, saved) as net, mode:
            results = flat.forward(net, {name: x.clone() for name, x in given.items()})
            return {name: x.clone() for name, x in results.items()}
        return {}

    run(plain := FullPadding(None), inputs)
    if not plain.unpacking_line:
        return Packing(plain.packs)
    longer: dict[str, None] = {}
    for shorten in (True, False):
        short = run(mode := FullPadding(None, shorten=shorten), inputs | noise)
        if not mode.unpacking_line:  # The module passes `total_length`.
            return Packing(is_used=True)
        full = run(FullPadding(0 if shorten else 1, shorten=shorten), inputs | noise)
        for name in short if full else ():
            if not _starts_with(full[name], short[name]):
                raise ModelError(
                    f"pad_packed_sequence at {mode.unpacking_line} pads to the longest sequence, "
                    f"and the output {name!r} depends on how far that is, but a bundle's shapes "
                    "are fixed. Pass it total_length=, or leave the padding out of that output"
                )
            if full[name].shape != short[name].shape:
                longer[name] = None
    return Packing(is_used=True, longer_outputs=list(longer))


def _starts_with(full: torch.Tensor, short: torch.Tensor) -> bool:
    start = full[tuple(map(slice, short.shape))] if full.ndim == short.ndim else full
    return start.shape == short.shape and torch.allclose(start, short, 1e-4, 1e-6, equal_nan=True)
