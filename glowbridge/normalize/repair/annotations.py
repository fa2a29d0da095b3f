"""Repairs of the shapes that a model writes beside its tensors. Only the inputs' are needed."""

import onnx_ir as ir

from glowbridge.normalize.repair.patient import Patient
from glowbridge.normalize.values import name_of, written_dims
from glowbridge.wording import listing, spell_dims


def open_negative_dimensions(patient: Patient) -> None:
    graph, names = patient.model.graph, []
    for value in (*graph.inputs, *_results(graph)):
        dims = list(value.shape or ())
        opened = [None if isinstance(dim, int) and dim < 0 else dim for dim in dims]
        if any(dim is None for dim in opened):
            value.shape = ir.Shape(opened)
            names.append(repr(value.name))
    if names:
        patient.notices.append(f"the negative dimensions of {listing(names)} are taken as open.")


def drop_annotations(patient: Patient) -> None:
    """Which of them were stale shows only once the shapes are worked out."""
    graph = patient.model.graph
    for value in _results(graph):
        if value.shape is not None and (source := value.producer()) and source.graph is graph:
            patient.annotations[name_of(value)] = value.shape
        value.shape = None
        if not value.is_graph_output():
            value.type = None


def stale_annotations(patient: Patient, specialized: ir.Graph) -> list[str]:
    """A notice, if the model's annotations contradict the shapes in `specialized`."""
    stale = [
        f"{value.name!r} is {_spell(value.shape)}, not {_spell(written)}"
        for node in specialized
        for value in node.outputs
        if value.shape is not None
        and (written := patient.annotations.get(name_of(value))) is not None
        and _contradicts(written, value.shape)
    ]
    return [f"stale shape annotations were dropped: {listing(stale)}."] if stale else []


def count_contradictions(patient: Patient, specialized: ir.Graph) -> int:
    """How many of the sizes that the model declares are others in `specialized`."""
    return sum(
        isinstance(dim, int) and dim != size
        for value in _results(specialized)
        for dim, size in zip(
            patient.annotations.get(str(value.name), ()), value.shape or (), strict=False
        )
    )


def _spell(shape: ir.Shape) -> str:
    return spell_dims(written_dims(shape))


def _results(graph: ir.Graph) -> list[ir.Value]:
    return [value for node in graph.all_nodes() for value in node.outputs]


def _contradicts(written: ir.Shape, actual: ir.Shape) -> bool:
    return len(written) != len(actual) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(written, actual, strict=True)
    )
