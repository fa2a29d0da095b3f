"""Lends out a module in eval mode, and undoes whatever running it changes."""

import contextlib
import copy
from collections.abc import Iterator

import torch

from glowbridge.frontend.pytorch.state.snapshot import Snapshot


@contextlib.contextmanager
def eval_mode(module: torch.nn.Module, saved: Snapshot | None = None) -> Iterator[torch.nn.Module]:
    """The module to run. Afterwards it is as `saved` has it, by default as it is now."""
    if isinstance(module, torch.jit.ScriptModule):
        # TorchScript keeps attributes where Python can't list them, so a copy runs.
        module = copy.deepcopy(module)
    # Some layers, such as LoRA's, rewrite their weights when they leave training mode.
    saved = saved or Snapshot({"": module}, with_parameters=module.training)
    # The fast path of nn.TransformerEncoder gives other numbers at padded positions than training
    # and the export do, and fails on a row that is all padding.
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module.eval()
            yield module
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        saved.restore()
