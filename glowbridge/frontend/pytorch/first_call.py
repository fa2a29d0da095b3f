"""Makes the first call of a module, and looks for inputs that it accepts if the user gave none.

`--shape` gives only shapes, so the values are made up. Zeros suit most inputs, but not a length.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch

from glowbridge.core.strings import listing
from glowbridge.frontend.pytorch.export import class_name
from glowbridge.frontend.pytorch.export_errors import diagnose_call, explain_errors
from glowbridge.frontend.pytorch.forward_signature import ExampleCall
from glowbridge.frontend.pytorch.state.analysis import find_output_names
from glowbridge.frontend.pytorch.state.module_state import Tensors
from glowbridge.frontend.pytorch.state.snapshot import Snapshot
from glowbridge.options import Bounds, ModelOptions


def first_call(
    module: torch.nn.Module, saved: Snapshot, call: ExampleCall, options: ModelOptions
) -> list[str]:
    """Returns the names of the module's results. It may replace made-up values in `call.inputs`."""
    inputs = "the zeros that stand in for its inputs" if call.is_made_up else "its example inputs"
    if ranges := [name for name, size in options.dims.items() if isinstance(size, Bounds)]:
        inputs += f", with the range of {listing(map(repr, ranges))} from --dim,"
    diagnose = partial(diagnose_call, from_flags=call.is_made_up)
    with explain_errors(f"{class_name(module)} fails on {inputs}", diagnose):
        try:
            return find_output_names(module, saved, call)
        except Exception:
            zeros = call.inputs
            for other in _other_integers(zeros, options) if call.is_made_up else ():
                call.inputs = zeros | other
                with suppress(Exception):
                    return find_output_names(module, saved, call)
            raise


def _other_integers(inputs: Tensors, options: ModelOptions) -> Iterator[Tensors]:
    """Yields ones for the integer inputs, and then each size of an axis for possible lengths."""
    free = {name: x for name, x in inputs.items() if name not in options.constants}
    ones = {name: torch.ones_like(x) for name, x in free.items() if not x.is_floating_point()}
    lengths = [name for name, x in ones.items() if x.ndim <= 1 and x.dtype != torch.bool]
    if ones:
        yield ones
    for size in sorted({size for x in inputs.values() for size in x.shape}) if lengths else ():
        yield ones | {name: ones[name] * size for name in lengths}
