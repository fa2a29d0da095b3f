"""Makes a model that is fixed to one length of signal take another, and checks the result."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from glowbridge.core.errors import BlockedError, GlowbridgeError
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.graph.streams import Stream
from glowbridge.options import InputShape
from glowbridge.verify.comparison.tolerance import MAX_TOLERANCE, relative_error
from glowbridge.verify.inputs.sampler import Sampler
from glowbridge.verify.localization.localizer import Normalize
from glowbridge.verify.references.loading import open_closest
from glowbridge.verify.streams.size_edits import with_sizes_edited


def without_stream(loaded: LoadedModel) -> LoadedModel:
    """The model as it is without `--stream`, at the length at which it was read."""
    options = replace(loaded.options, stream={}, window=None, no_state=True, time_axes=None)
    return replace(loaded, options=options, network=loaded.network.whole_signal or loaded.network)


def at_length(whole: LoadedModel, stream: Stream, length: int, normalize: Normalize) -> LoadedModel:
    """Return the whole-signal model for signals of `length`, or raise `RunError`."""
    if length == stream.signal:
        return whole
    other = resized(whole, stream.inputs, length, normalize)
    require_same_start(*((whole, other) if length > stream.signal else (other, whole)), stream)
    return other


def resized(
    whole: LoadedModel, axes: Mapping[str, int], length: int, normalize: Normalize, slack: int = 0
) -> LoadedModel:
    """Edit the model so that the first of `axes` has `length`. `slack` is `with_sizes_edited`'s."""
    first, axis = next(iter(axes.items()))
    signal = whole.inputs[first][1][axis]
    zeros = {name: np.zeros(shape, dtype) for name, (dtype, shape) in whole.inputs.items()}
    longer = zeros | {
        name: zeros[name].take([0] * (zeros[name].shape[at] * length // signal), at)
        for name, at in axes.items()
    }
    before, after = (
        {name: x.shape for name, x in whole.to_model_layout(arrays).items()}
        for arrays in (zeros, longer)
    )
    proto = with_sizes_edited(whole.source.proto, before, after, slack)
    shapes = {name: InputShape(shape) for name, shape in after.items()}
    options = replace(whole.options, shapes=shapes, dims={})
    try:
        network = replace(normalize(proto, options), kept_float=whole.network.kept_float)
    except BlockedError as error:
        raise RunError(f"{error.blockers[0].subject}: {error.blockers[0].cause}") from error
    except GlowbridgeError as error:
        raise RunError(str(error).splitlines()[0]) from error
    description = f"{whole.source.description}, resized to {length} positions"
    source = replace(whole.source, proto=proto, examples={}, description=description)
    return replace(whole, source=source, options=options, network=network)


def require_same_start(short: LoadedModel, long: LoadedModel, stream: Stream) -> None:
    """Check the edit without the bundle: up to the delay, a signal's end changes nothing."""
    signal = next(Sampler(long).samples(1)).arrays
    start = {name: x[tuple(map(slice, short.inputs[name][1]))] for name, x in signal.items()}
    first, second = (
        open_closest(model).run(model, {**model.resets, **arrays})
        for model, arrays in ((short, start), (long, signal))
    )
    name, axis = next(iter(stream.inputs.items()))
    short_length, long_length = start[name].shape[axis], signal[name].shape[axis]
    rest = short_length % stream.multiple  # No step gives these last positions.
    for output, record in stream.outputs.items():
        if record.axis is None:
            continue
        sizes = [x[output].shape[record.axis] + record.delay - record.tail for x in (first, second)]
        stepped = sizes[1] * (short_length - rest) // long_length
        kept = range(min(stepped - record.delay, first[output].shape[record.axis]))
        if rest and not kept:
            raise RunError(f"all of its output {output!r} depends on where the signal ends")
        parts = (x[output].take(kept, record.axis) for x in (first, second))
        if (not rest and sizes[0] != stepped) or relative_error(*parts) > MAX_TOLERANCE:
            raise RunError(f"at another length, its output {output!r} is something else")
