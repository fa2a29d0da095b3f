"""What a bundle is compared with: the model as given, in the first thing that runs it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.loaded_model import Engine, LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError, Session, guarded
from glowbridge.graph.recurrence import DYNAMIC_LSTM
from glowbridge.verify.comparison.tolerance import Trials
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sampler
from glowbridge.verify.references.engines import (
    EngineSession,
    load,
    name_of_engine,
    open_network,
    open_normalized,
)
from glowbridge.verify.references.integrity import AlteredModel, require_unaltered
from glowbridge.verify.references.model_edits import (
    with_dynamic_shapes,
    with_float_lstms,
    with_oldest_versions,
    with_state_exposed,
)


@dataclass(frozen=True)
class Reference:
    """`run` takes all of the bundle's inputs, ignores those it lacks, and may raise `RunError`."""

    description: str
    run: Callable[[Arrays], Arrays]
    note: str | None = None  # why it is not the model as given
    exact: frozenset[str] = frozenset()  # the outputs that have to be equal
    # Measures the noise of a call, for a reference that is held to a quantized bundle's integers.
    layerwise_trials: Callable[[Arrays], Trials] | None = None
    opened: "ReferenceSession | None" = None  # None for a framework


@dataclass(frozen=True)
class ReferenceSession:
    session: EngineSession
    description: str
    note: str | None
    model: onnx.ModelProto | None  # with the user's layers; None if the normalized one stands in
    engine: Engine = "onnxruntime"

    @property
    def full_description(self) -> str:
        return f"{name_of_engine(self.engine)} on {self.description}"

    def with_model(self, model: onnx.ModelProto, loaded: LoadedModel) -> "ReferenceSession":
        """An edited form of the model, in the same engine."""
        return replace(self, session=load(model, self.engine, loaded.network))

    def feeds(self, loaded: LoadedModel, arrays: Arrays) -> Arrays:
        """What the session takes for the bundle's inputs."""
        if self.model is None:
            return arrays
        return {**loaded.to_model_layout(arrays), **constant_inputs(loaded)}

    def run(self, loaded: LoadedModel, arrays: Arrays) -> Arrays:
        outputs = self.session.run(self.feeds(loaded, arrays))
        return outputs if self.model is None else loaded.to_bundle_layout(outputs)


def original_reference(loaded: LoadedModel) -> Reference:
    run_module = loaded.source.run_original
    if run_module is None:
        return _as_reference(open_closest(loaded), loaded)

    def run(arrays: Arrays) -> Arrays:
        return loaded.to_bundle_layout(guarded(run_module, feeds_of_original(loaded, arrays)))

    return Reference("PyTorch" if loaded.source.kind == "pytorch" else "TensorFlow", run)


def feeds_of_original(loaded: LoadedModel, arrays: Arrays) -> Arrays:
    """What the model takes in its own framework for the bundle's inputs."""
    own = {name: array for name, array in arrays.items() if name not in loaded.lifted}
    return {**loaded.to_model_layout(own), **constant_inputs(loaded)}


def stateful_reference(loaded: LoadedModel, given: Reference) -> Reference:
    """A reference that takes and returns every state tensor; `given` if that one does."""
    return _as_reference(open_with_state(loaded), loaded) if loaded.lifted else given


def any_length_reference(loaded: LoadedModel) -> Reference:
    """The ONNX model without the length that it declares. Raises `RunError` if there is none."""
    closest, (_, caveat) = open_closest(loaded), _comparable(loaded.source.proto)
    assert closest.model is not None
    opened = closest.with_model(with_dynamic_shapes(closest.model), loaded)
    description = f"the model with its length left open{caveat}"
    return _as_reference(replace(opened, description=description, note=None), loaded)


def open_with_state(loaded: LoadedModel) -> ReferenceSession:
    given, caveat = _comparable(loaded.source.proto)
    for model, is_repaired, engine in _candidates(loaded, given):
        what = "export" if loaded.source.run_original else "original"
        what = "repaired model" if is_repaired else what
        description = f"the {what} with its state exposed{caveat}"
        if (exposed := with_state_exposed(model, loaded.network)) is not None:
            with suppress(RunError):
                session = load(exposed, engine, loaded.network)
                opened = ReferenceSession(session, description, None, exposed, engine)
                return opened if is_repaired else _require_runnable(opened, loaded)
    note = (
        "the original's state could not be exposed, so steps are compared with the normalized "
        "model, and only runs from the initial state with the original"
    )
    session = open_normalized(loaded.network, loaded.engine)
    return ReferenceSession(session, "the normalized model", note, None, loaded.engine)


def open_closest(loaded: LoadedModel) -> ReferenceSession:
    """Load the ONNX model as given or, failing that, with the least edit that lets it run."""
    given, caveat = _comparable(loaded.source.proto)
    opened = _first_that_loads(loaded, given, partial(load, network=loaded.network))
    return replace(opened, description=opened.description + caveat)


def open_for_timing(loaded: LoadedModel) -> ReferenceSession:
    """In ONNX Runtime with its optimizations, and with the model's layers as they are."""

    def optimized(model: onnx.ModelProto, engine: Engine) -> Session:
        if engine != "onnxruntime":
            raise RunError("only ONNX Runtime is timed")
        return Session(model, optimize=True)

    try:
        return _first_that_loads(loaded, loaded.source.proto, optimized)
    except RunError as refusal:
        note = f"{refusal}, so it runs the normalized model"
    return ReferenceSession(
        open_network(loaded.network, optimize=True), "the normalized model", note, None
    )


def _first_that_loads(
    loaded: LoadedModel,
    given: onnx.ModelProto,
    loader: Callable[[onnx.ModelProto, Engine], EngineSession],
) -> ReferenceSession:
    cause, own = None, loaded.source.description
    for model, is_repaired, engine in _candidates(loaded, given):
        if is_repaired:
            description, instead = "the repaired model", " with its repairs, and no other change"
        elif model is not given:
            description, instead = "the relabelled model", " labelled with older versions"
        else:
            description, instead = own, ""
        note = cause and f"{cause}, so {name_of_engine(engine)} runs it{instead}"
        try:
            opened = ReferenceSession(loader(model, engine), description, note, model, engine)
            return opened if is_repaired else _require_runnable(opened, loaded)
        except RunError as refusal:
            cause = cause or f"{name_of_engine(engine)} can't load {own} ({refusal})"
    raise RunError(cause)


def _comparable(given: onnx.ModelProto) -> tuple[onnx.ModelProto, str]:
    """The model that a bundle is meant to equal, and what a description of it has to add."""
    model = with_float_lstms(given)
    return model, "" if model is given else f", but with float LSTMs for {DYNAMIC_LSTM}"


def _candidates(
    loaded: LoadedModel, given: onnx.ModelProto
) -> Iterator[tuple[onnx.ModelProto, bool, Engine]]:
    """The model in ever more edited forms, whether each is repaired, and what is to run it."""
    engine, repair = loaded.engine, loaded.network.repair
    is_repaired = repair is not None
    if engine != "onnx.reference":
        yield given, False, engine
        yield with_oldest_versions(given), False, engine
    model = repair(given) if repair else given
    if is_repaired:
        require_unaltered(given, model, "repairing")
    if is_repaired and engine != "onnx.reference":
        yield model, True, engine
        yield with_oldest_versions(model), True, engine
    yield model, is_repaired, "onnx.reference"


def _require_runnable(opened: ReferenceSession, loaded: LoadedModel) -> ReferenceSession:
    """ONNX Runtime loads some models that need repair, and then refuses every input."""
    if not loaded.network.repair:
        return opened
    for sample in Sampler(loaded).samples(PATTERN_COUNT):
        try:
            opened.run(loaded, {**loaded.resets, **sample.arrays})
            return opened
        except RunError as refusal:
            last = refusal
    raise last


def constant_inputs(loaded: LoadedModel) -> dict[str, Array]:
    """The `--const` values, in the types and shapes that the model declares for them."""
    constants = {}
    for declared in loaded.source.proto.graph.input:
        if declared.name not in loaded.options.constants:
            continue
        tensor = declared.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        content = np.asarray(loaded.options.constants[declared.name])
        value = content.astype(dtype)
        if dtype.kind in "iub" and not np.array_equal(value, content):
            raise AlteredModel(f"the value of --const {declared.name} does not survive as {dtype}")
        if given := loaded.options.shapes.get(declared.name):
            shape = list(given.dims)
        else:
            dims = loaded.options.dims
            shape = [max(d.dim_value, 0) or dims.get(d.dim_param, -1) for d in tensor.shape.dim]
        if value.ndim != len(shape) and tensor.HasField("shape"):  # A flag's value is flat.
            value = value.reshape([1] * len(shape) if value.size == 1 else shape)
        constants[declared.name] = value
    return constants


def _as_reference(opened: ReferenceSession, loaded: LoadedModel) -> Reference:
    run = partial(opened.run, loaded)
    return Reference(opened.full_description, run, opened.note, opened=opened)
