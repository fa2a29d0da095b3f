"""Makes the inputs that `--int16-input` names 16-bit integers, such as a microphone's samples.

Such an input is first rounded inside the float network, so that calibration and the search for
wider layers can still give it floats. The finished model takes the integers themselves.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import UsageError
from glowbridge.core.strings import listing
from glowbridge.graph.editor import insert_after, new_node, redirect
from glowbridge.graph.network import State, shape_of
from glowbridge.graph.values import constant, name_of
from glowbridge.quantize.calibration import WIDE_LEVELS, Range

_INT16 = ir.DataType.INT16
_LEAST_PCM_PEAK = 2  # Whole numbers below this may be silence or full scale in -1 to 1.


def round_inputs(
    graph: ir.Graph, states: Sequence[State], names: Sequence[str], samples: Sequence[Arrays]
) -> list[str]:
    """Puts a QDQ pair after each named input, and returns notices."""
    carried = {state.input for state in states}
    floats = (x for x in graph.inputs if x.dtype == ir.DataType.FLOAT and not x.is_graph_output())
    eligible = {name_of(x): x for x in floats if x.name not in carried and x.uses()}
    notices = []
    for name in dict.fromkeys(names):
        if (value := eligible.get(name)) is None:
            raise UsageError(
                "--int16-input takes a float32 input that the model reads, and that is neither "
                f"state nor an output. {name!r} is not one; the model has "
                f"{listing(map(repr, eligible)) if eligible else 'none'}"
            )
        scale, shape = _scale(name, samples), shape_of(value)
        if scale not in (1, 1 / WIDE_LEVELS):
            notices.append(
                f"the samples of {name!r} exceed -1 to 1, so its 16 bits have the scale {scale:g}"
            )
        params = [constant(scale, np.float32, f"{name}/scale"), constant(0, np.int16)]
        integers = new_node("QuantizeLinear", [value, *params], f"{name}/samples", shape, _INT16)
        real = new_node("DequantizeLinear", [*integers.outputs, *params], f"{name}/float", shape)
        insert_after(value, [integers, real])
        redirect(value, real.outputs[0], [integers])
    return notices


def take_integers(graph: ir.Graph, names: Sequence[str]) -> None:
    """Replaces each rounded input with the integers that it was rounded to."""
    for index, value in enumerate([*graph.inputs]):
        if value.name in names:
            [quantize] = value.consumers()
            graph.inputs[index] = ir.val(name_of(value), _INT16, value.shape)
            quantize.outputs[0].replace_all_uses_with(graph.inputs[index])


def _scale(name: str, samples: Sequence[Arrays]) -> float:
    """Returns a scale that takes PCM as it is, however loud the samples happen to be."""
    peak = max(float(np.abs(sample[name]).max(initial=1)) for sample in samples)
    is_whole = all((sample[name] == np.rint(sample[name])).all() for sample in samples)
    if is_whole and _LEAST_PCM_PEAK <= peak <= WIDE_LEVELS:
        return 1
    return float(Range(0, peak).widened().params.scale)
