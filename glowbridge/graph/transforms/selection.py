"""What `--input-tensor` and `--output-tensor` select, in a graph of any framework."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from glowbridge.core.errors import UsageError
from glowbridge.core.wording import closest, listing
from glowbridge.graph.protos import reachable
from glowbridge.options import ModelOptions


@dataclass(frozen=True)
class NodeTensors:
    """A layer, by the names of its tensors."""

    reads: Sequence[str]
    writes: Sequence[str]


@dataclass(frozen=True)
class Selection:
    inputs: list[str]
    outputs: list[str]
    nodes: list[int]  # the positions of the layers between them, in order


def select(
    nodes: Sequence[NodeTensors],
    inputs: Sequence[str],
    outputs: Sequence[str],
    options: ModelOptions,
) -> Selection:
    """The part that the outputs need. The model's own inputs stay where it still reads them."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.writes if name}
    known = {*inputs, *writers}
    starts = _resolve("--input-tensor", options.input_tensors, known)
    ends = _resolve("--output-tensor", options.output_tensors, known) or list(outputs)
    sources = {name: nodes[index].reads for name, index in writers.items() if name not in starts}
    reached = reachable(ends, sources)
    for name in starts:
        if name in ends:
            raise UsageError(f"--input-tensor {name!r} is an output too, which leaves no layers")
        if name not in reached:
            raise UsageError(
                f"--input-tensor {name!r} has no effect on {listing(map(repr, ends))}. "
                "Name a tensor that comes before the outputs"
            )
    own = [name for name in inputs if name in reached]
    kept = {writers[name] for name in reached.difference(starts) if name in writers}
    return Selection(list(dict.fromkeys([*starts, *own])), ends, sorted(kept))


def _resolve(flag: str, names: Iterable[str], known: Collection[str]) -> list[str]:
    resolved = []
    for name in names:
        # TensorFlow's users name an operation for its first result.
        spellings = [spelling for spelling in (name, f"{name}:0") if spelling in known]
        if not spellings:
            raise UsageError(
                f"{flag} names {name!r}, but the model has no such tensor. "
                f"The closest are {closest(name, known)}"
            )
        resolved.append(spellings[0])
    return list(dict.fromkeys(resolved))
