"""Reads the `--calibration` data of a stream, whose clips may have any length."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Arrays
from glowbridge.graph.axes import UNBOUNDED
from glowbridge.graph.lengths import Length
from glowbridge.graph.network import Network, shape_of, to_ir_shape
from glowbridge.graph.values import name_of
from glowbridge.options import Calibration
from glowbridge.quantize.samples import Samples, read_samples


def read_signals(
    data: Calibration, network: Network, fixed: Mapping[str, object], *, hold_out: bool
) -> Samples:
    """Like `read_samples`, for a step network. Each result fits its whole-signal network."""
    assert network.stream
    assert network.whole_signal
    whole, axes, inputs, lengths = network.whole_signal, network.stream.inputs, [], {}
    for value in whole.model.graph.inputs:
        name, shape = name_of(value), [*shape_of(value)]
        if name in axes:
            lengths[name], shape[axes[name]] = shape[axes[name]], Length("T", 1, UNBOUNDED).extent
        inputs.append(ir.val(name, value.dtype, to_ir_shape(shape)))
    any_length = ir.Model(ir.Graph(inputs, [], nodes=[]), ir_version=whole.model.ir_version)
    samples = read_samples(data, replace(whole, model=any_length), fixed, hold_out=hold_out)
    return replace(
        samples,
        calibration=_cut(samples.calibration, axes, lengths),
        evaluation=_cut(samples.evaluation, axes, lengths),
    )


def _cut(
    clips: Sequence[Arrays], axes: Mapping[str, int], lengths: Mapping[str, int]
) -> list[Arrays]:
    """Joins the clips, and cuts them to these lengths. The first ones complete the last signal."""
    if not clips:
        return []
    joined = {k: np.concatenate([clip[k] for clip in clips], axis) for k, axis in axes.items()}
    first = next(iter(axes))
    count = -(-joined[first].shape[axes[first]] // lengths[first])
    return [
        {
            **clips[number * len(clips) // count],
            **{
                name: joined[name].take(np.arange(size) + number * size, axes[name], mode="wrap")
                for name, size in lengths.items()
            },
        }
        for number in range(count)
    ]
