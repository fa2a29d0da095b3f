"""Makes the step network of a whole-signal network, whose shapes are fixed at one length."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from glowbridge.core.errors import BlockedError, ModelError, UsageError
from glowbridge.graph.cleanup import remove_dead_nodes, to_model
from glowbridge.graph.editor import editable_copy, redirect
from glowbridge.graph.lengths import lengths_in
from glowbridge.graph.network import Network, constant_of, shape_of
from glowbridge.graph.streams import History, Stream, is_history
from glowbridge.graph.traits import moved_operands
from glowbridge.graph.values import constant, input_shape, name_of, operand
from glowbridge.normalize.simplify.common_subexpressions import eliminate_common_subexpressions
from glowbridge.normalize.simplify.padding import fold_padding
from glowbridge.normalize.stream.early import move_to_start
from glowbridge.normalize.stream.idioms import rewrite_idioms
from glowbridge.normalize.stream.signals import SignalRewriter
from glowbridge.normalize.stream.sliding import WindowRewriter, kept_positions
from glowbridge.normalize.stream.steps import StepBuilder
from glowbridge.normalize.stream.timeline import Timeline, trace_time


class BlockError(UsageError):
    """The largest block is no multiple of the model's strides."""

    def __init__(self, block: int, multiple: int) -> None:
        self.multiple = multiple
        super().__init__(
            f"the model's strides need blocks that are a multiple of {multiple} positions, but the "
            f"time axis has {block}"
        )


def trace_network(whole: Network, axes: Mapping[str, int]) -> tuple[ir.Graph, Timeline]:
    """Returns an editable copy of the graph, and its timeline.

    Any state that the model passes itself is fixed at its reset value, as it is for a whole signal.
    """
    graph = editable_copy(whole)
    for state in whole.states:
        value = next(x for x in graph.inputs if x.name == state.input)
        redirect(value, constant(state.reset))
        graph.inputs.remove(value)
        graph.outputs.remove(next(x for x in graph.outputs if x.name == state.output))
    rewrite_idioms(graph, axes)
    remove_dead_nodes(graph)
    return graph, trace_time(graph, axes)


def make_step_network(
    whole: Network, axes: Mapping[str, int], block: int, *, slides: bool = False
) -> Network:
    """Returns the step network. `axes` are the time axes of the inputs, and are not negative.

    `block` is the largest block of the first of those inputs. With `slides`, the length of `whole`
    is the window.
    """
    graph, timeline = trace_network(whole, axes)
    notices, layers = [*whole.notices], [*timeline.layers]
    receptive_field = timeline.length if slides else timeline.receptive_field()
    interpolating = {
        name_of(node): "it interpolates along the stream's time axis"
        for node, layer in timeline.layers.items()
        if node.op_type == "Resize" and not moved_operands(node)
        if input_shape(node)[layer.axis] != shape_of(node.outputs[0])[layer.axis]
    }
    rewriter: SignalRewriter | WindowRewriter
    if slides:
        kept, possible = kept_positions(timeline, block), kept_positions(timeline)
        best = timeline.multiple(node for node in layers if node.outputs[0] in possible)
        multiple = timeline.multiple(node for node in layers if node.outputs[0] in kept)
        if block % multiple:
            raise BlockError(block, multiple)
        if multiple < best:
            notices.append(
                f"each step computes more than it must, since a block of {block} is no multiple of "
                f"the model's strides. Make the time axis a multiple of {best} with --shape, "
                "which saves time but may take more memory."
            )
        rewriter = WindowRewriter(StepBuilder(graph, timeline, multiple, block), kept)
    else:
        multiple = timeline.multiple(layers)
        _check(timeline, multiple, block)
        rewriter = SignalRewriter.of(StepBuilder(graph, timeline, multiple, block))
    outputs, build = rewriter.rewrite(), rewriter.build
    _finish(build, first=[*outputs])
    if not (build.states or any(map(is_history, build.graph))):
        notices.append(
            "no layer reads an earlier position, so nothing is carried between blocks. "
            "Check that --stream names the time axis, and not the batch."
        )
    stream = Stream(
        multiple,
        block,
        inputs={name_of(x): axes[name_of(x)] for x in graph.inputs if x.name in axes},
        outputs=outputs,
        signal=timeline.length,
        receptive_field=receptive_field,
        ended=build.ended.name if build.ended else None,
        window=timeline.length if slides else None,
        float_layers=build.float_layers | interpolating,
    )
    return replace(
        whole,
        model=to_model(graph),
        states=tuple(build.states),
        lengths=tuple(lengths_in(size for x in graph.inputs for size in shape_of(x))),
        streamable=False,
        stream_axes={},
        allows_short_steps=False,
        unlifted_layers={},
        notices=tuple(notices),
        stream=stream,
        whole_signal=replace(whole, kept_float=whole.kept_float.union(stream.float_layers)),
    )


def _check(timeline: Timeline, multiple: int, block: int) -> None:
    if timeline.blockers:
        raise BlockedError(timeline.blockers)
    if block % multiple:
        raise BlockError(block, multiple)
    if timeline.length % multiple:
        raise ModelError(
            f"the model is fixed at {timeline.length} positions, but its strides need a multiple "
            f"of {multiple} to stream. Export it at such a length, or with an open time axis"
        )


def _finish(build: StepBuilder, first: list[str]) -> None:
    """Simplifies the graph, and puts the outputs named in `first` before the states."""
    graph = build.graph
    graph.sort()
    for simplify in (fold_padding, eliminate_common_subexpressions):
        remove_dead_nodes(graph)
        simplify(graph)
    remove_dead_nodes(graph)
    move_to_start(build)
    _share_histories(build)
    graph.sort()
    outputs = sorted(graph.outputs, key=lambda value: value.name not in first)
    graph.outputs.clear()
    graph.outputs.extend(outputs)


def _share_histories(build: StepBuilder) -> None:
    """Lets all that read the past of one tensor use its longest history."""
    groups: dict[object, list[ir.Node]] = defaultdict(list)
    for node in filter(is_history, build.graph):
        history, initial = History.of(node), constant_of(operand(node, 1))
        if operand(node, 1) is None or (initial is not None and initial.shape[history.axis] == 1):
            start = history.fill if initial is None else initial.tobytes()
            groups[node.inputs[0], history.axis, start].append(node)
    for nodes in groups.values():
        *others, longest = sorted(nodes, key=lambda node: History.of(node).size)
        history = History.of(longest)
        for node in others:
            build.layer, start = name_of(node), history.size - History.of(node).size
            redirect(node.outputs[0], build.crop(longest.outputs[0], history.axis, start))
