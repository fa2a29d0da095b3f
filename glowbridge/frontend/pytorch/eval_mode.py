"""Runs a user's module in eval mode, and afterwards undoes whatever that changed in it."""

import contextlib
import copy
from collections.abc import Iterator

import torch

from glowbridge.frontend.pytorch.state.snapshot import Snapshot
from glowbridge.graph.weight_store import large_store


@contextlib.contextmanager
def eval_mode(module: torch.nn.Module, saved: Snapshot | None = None) -> Iterator[torch.nn.Module]:
    """Yields the module to call, in eval mode, without gradients and with a forked RNG.

    On exit the module is restored to `saved`, or by default to its state on entry.
    """
    if isinstance(module, torch.jit.ScriptModule):
        # Python can't list a TorchScript module's attributes to restore them, so a copy is run.
        module = copy.deepcopy(module)
    if store := large_store():
        store.switch_to(module)
    # Some layers, such as LoRA's, rewrite their weights when they leave training mode.
    saved = saved or Snapshot({"": module}, with_parameters=module.training)
    # The fast path of nn.TransformerEncoder differs from training and from the export at padded
    # positions, and fails on a row that is all padding.
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module.eval()
            yield module
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        saved.restore()
