"""What a bundle is compared with: the model as given, or else the closest thing that runs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from glowbridge.network import Array, Network
from glowbridge.normalize import to_onnx, unroll
from glowbridge.verify.sessions import Refused, Session, attempt
from glowbridge.verify.subject import Arrays, Subject
from glowbridge.verify.variants import with_oldest_versions, with_state_exposed


@dataclass(frozen=True)
class Reference:
    """`run` takes all of the bundle's inputs, ignores those it lacks, and may raise `Refused`."""

    description: str
    run: Callable[[Arrays], Arrays]
    note: str | None = None  # why it is not the model as given


@dataclass(frozen=True)
class Opened:
    session: Session
    description: str
    note: str | None


def original(subject: Subject) -> Reference:
    run_module = subject.source.run_original
    if run_module is None:
        return _in_onnx_runtime(open_closest(subject), subject)
    lifted, constants = subject.lifted, constant_inputs(subject)

    def run(arrays: Arrays) -> Arrays:
        own = {name: array for name, array in arrays.items() if name not in lifted}
        outputs: Arrays = attempt(run_module, {**own, **constants})
        return outputs

    return Reference("PyTorch", run)


def with_state(subject: Subject, given: Reference) -> Reference:
    """A reference that takes and returns every state tensor; `given` if that one does."""
    if not subject.lifted:
        return given
    exposed = with_state_exposed(subject.source.proto, subject.network)
    if exposed is not None:
        what = "export" if subject.source.run_original else "original"
        with suppress(Refused):
            opened = Opened(Session(exposed), f"the {what} with its state exposed", None)
            return _in_onnx_runtime(opened, subject)
    note = "the original's state could not be exposed, so the normalized model stands in for it"
    opened = Opened(open_network(subject.network), "the normalized model", note)
    return _in_onnx_runtime(opened, subject)


def open_closest(subject: Subject, *, optimize: bool = False) -> Opened:
    """Load the ONNX model as given or, failing that, what is nearest to it."""
    proto = subject.source.proto
    try:
        return Opened(Session(proto, optimize=optimize), "the model as given", None)
    except Refused as refusal:
        cause = f"ONNX Runtime can't load the model as given ({refusal})"
    with suppress(Refused):
        session = Session(with_oldest_versions(proto), optimize=optimize)
        note = f"{cause}, so it runs the same graph labelled with older versions"
        return Opened(session, "the relabelled model", note)
    session = open_network(subject.network, optimize=optimize)
    note = f"{cause}, so it runs the normalized model, and normalizing itself goes unchecked"
    return Opened(session, "the normalized model", note)


def open_network(
    network: Network,
    export: Callable[[Network], onnx.ModelProto] = to_onnx,
    *,
    optimize: bool = False,
) -> Session:
    try:
        return Session(export(network), optimize=optimize)
    except Refused:  # ONNX Runtime lacks some forms of the recurrent layers.
        return Session(export(unroll(network)), optimize=optimize)


def constant_inputs(subject: Subject) -> dict[str, Array]:
    """The `--const` values, in the types and shapes that the model declares for them."""
    constants = {}
    for declared in subject.source.proto.graph.input:
        if declared.name not in subject.options.constants:
            continue
        tensor = declared.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        value = np.asarray(subject.options.constants[declared.name]).astype(dtype)
        if given := subject.options.shapes.get(declared.name):
            shape = list(given.dims)
        else:
            dims = subject.options.dims
            shape = [max(d.dim_value, 0) or dims.get(d.dim_param, -1) for d in tensor.shape.dim]
        if value.ndim != len(shape) and tensor.HasField("shape"):  # A flag's value is flat.
            value = value.reshape([1] * len(shape) if value.size == 1 else shape)
        constants[declared.name] = value
    return constants


def _in_onnx_runtime(opened: Opened, subject: Subject) -> Reference:
    constants = constant_inputs(subject)
    return Reference(
        f"ONNX Runtime on {opened.description}",
        lambda arrays: opened.session.run({**arrays, **constants}),
        opened.note,
    )
