"""The passes, in order."""

from collections.abc import Callable
from functools import partial

import onnx
import onnx_ir as ir

from glowbridge.graph.network import Network
from glowbridge.graph.tidy import remove_dead_nodes, to_model
from glowbridge.graph.transforms.affine import fold_affine
from glowbridge.normalize.draft import Draft
from glowbridge.normalize.layout import set_layout
from glowbridge.normalize.repair import repair, repaired_onnx
from glowbridge.normalize.simplify.duplicates import merge_duplicates
from glowbridge.normalize.simplify.groups import split_groups
from glowbridge.normalize.simplify.padding import fold_padding
from glowbridge.normalize.simplify.transposes import merge_transposes
from glowbridge.normalize.specialize import specialize
from glowbridge.normalize.state.caches import find_caches
from glowbridge.normalize.state.lift import lift_states
from glowbridge.normalize.state.pairs import pair_states, report_uncarried
from glowbridge.normalize.state.streaming import find_stream_axes
from glowbridge.options import ModelOptions

_PASSES: tuple[Callable[[Draft], None], ...] = (
    pair_states,
    lift_states,
    find_caches,
    find_stream_axes,
    report_uncarried,
    set_layout,
)
_SIMPLIFICATIONS: tuple[Callable[[ir.Graph], None], ...] = (
    merge_transposes,
    split_groups,
    fold_padding,
    fold_affine,
    merge_duplicates,
)


def normalize(proto: onnx.ModelProto, options: ModelOptions) -> Network:
    """The model as a back end wants it, with its recurrent layers kept. `proto` is only read."""
    return finish(specialize(repair(proto, options)))


def finish(draft: Draft) -> Network:
    for run in _PASSES:
        run(draft)
        remove_dead_nodes(draft.graph)
    for simplify in _SIMPLIFICATIONS:
        simplify(draft.graph)
        remove_dead_nodes(draft.graph)
    stream_axes = draft.options.time_axes or draft.stream_axes
    return Network(
        to_model(draft.graph),
        states=tuple(draft.states),
        streamable=bool(stream_axes),
        stream_axes=stream_axes,
        allows_short_steps=draft.allows_short_steps,
        unlifted_layers=draft.unlifted_layers,
        notices=tuple(draft.notices),
        channels_last=frozenset(draft.channels_last),
        repair=partial(repaired_onnx, options=draft.options) if draft.repaired else None,
    )
