"""The part of loading that `--stream` adds: it makes the step network of a whole-signal model.

A graph of fixed shapes can hide a dependence on the length, as in a division by it. So where the
model allows it, it is read at two lengths, and both must give the same step network.
"""

from dataclasses import replace

from glowbridge.core.errors import BlockedError, GlowbridgeError, ModelError
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.network import Network
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.normalize import (
    analyze_network,
    dependence_on_length,
    make_step_network,
    normalize,
    trace_network,
)
from glowbridge.options import ModelOptions
from glowbridge.pipeline.shape_layouts import AnalyzedModel
from glowbridge.pipeline.stream_flags import (
    check_ranges,
    without_ranges,
)
from glowbridge.pipeline.stream_readings import (
    Analyze,
    Load,
    Reading,
    analyzed,
    first_reading,
    read,
    window_reading,
)
from glowbridge.verify.streams.lengthening import require_same_start, resized, without_stream


def analyze_stream(load: Load, analyze: Analyze, options: ModelOptions) -> AnalyzedModel:
    """Return the model with the analysis of its step network, or with its blockers."""
    given, options = options, without_ranges(options)
    reading = (window_reading if options.window else first_reading)(load, analyze, options)
    check_ranges(reading.source, given)
    if reading.is_fixed and not (reading.analysis.blockers or options.window):
        reading = _at_whole_multiples(reading, analyze)
    if not (reading.is_fixed or reading.analysis.blockers or options.window):
        # The first signal may be so short that it is a special case, so it gets a second chance.
        for _ in range(2):
            earlier, reading = reading, read(load, analyze, options, reading.longer())
            if reading.analysis.blockers or not (error := _disagreement(earlier, reading)):
                break
        else:
            assert error is not None
            return _blocked(reading, error)
    if reading.analysis.blockers:
        return reading.source, reading.analysis
    if isinstance(reading.steps, Network):
        return reading.source, analyze_network(reading.steps, reading.options)
    return _blocked(reading, reading.steps)


def streamed_like(steps: Network, whole: Network) -> Network:
    """Make `whole`, which has inner tensors as outputs, into a stream like the network `steps`."""
    stream = steps.stream
    assert stream is not None
    if stream.window is None:  # An output can't hold time together with another axis.
        _, timeline = trace_network(whole, stream.inputs)
        folded = {value.name for value, time in timeline.times.items() if time.folded > 1}
        whole = replace(whole, model=whole.model.clone())
        for value in [x for x in whole.model.graph.outputs if x.name in folded]:
            whole.model.graph.outputs.remove(value)
    return make_step_network(whole, stream.inputs, stream.block, slides=stream.window is not None)


def _blocked(reading: Reading, error: GlowbridgeError) -> AnalyzedModel:
    if not isinstance(error, BlockedError):
        raise error
    return reading.source, replace(reading.analysis, blockers=error.blockers)


def _disagreement(first: Reading, second: Reading) -> GlowbridgeError | None:
    if isinstance(second.steps, BlockedError):
        return None if str(first.steps) == str(second.steps) else second.steps
    steps = [x.steps for x in (first, second) if isinstance(x.steps, Network)]
    if not steps and str(first.steps) == str(second.steps):
        return None
    wholes = first.analysis.network, second.analysis.network
    blocker = dependence_on_length(wholes, steps, second.axes)
    return BlockedError([blocker]) if blocker else None


def _at_whole_multiples(reading: Reading, analyze: Analyze) -> Reading:
    """Lengthen a model whose fixed length is no multiple of its strides, as every signal is."""
    whole = LoadedModel(reading.source, reading.analysis.options, reading.analysis.network)
    _, timeline = trace_network(whole.network, reading.axes)
    multiple, length = timeline.multiple(timeline.layers), timeline.length
    if timeline.blockers or reading.block % multiple or not length % multiple:
        return reading
    # One more multiple changes the size of every tensor that has time.
    longer = (-(-length // multiple) + 1) * multiple
    original = without_stream(whole)
    try:
        if reading.source.run_original:
            raise RunError("only an ONNX or TFLite file can be resized")
        other = resized(original, reading.axes, longer, normalize, slack=multiple - 1)
        source = replace(reading.source, proto=other.source.proto, examples={})
        result = analyzed(source, analyze, reading.options)
        if not result.analysis.blockers and isinstance(result.steps, Network):
            assert result.steps.stream is not None
            require_same_start(original, other, result.steps.stream)
            notice = (
                f"the model is fixed at {length} positions, but a stream's signals are multiples "
                f"of {multiple}. Each layer pads and crops them as it does at {length}."
            )
            return replace(result, source=replace(source, notices=(*source.notices, notice)))
    except RunError as cause:
        raise ModelError(
            f"the model is fixed at {length} positions, but its strides need a multiple of "
            f"{multiple} to stream, and it can't be lengthened ({cause}). "
            "Export it at such a length, or with an open time axis"
        ) from cause
    return result
