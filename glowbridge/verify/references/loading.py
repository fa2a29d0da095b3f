"""Creates the references that a bundle is compared with.

The reference is the user's model in its own framework where there is one, and otherwise the ONNX
model in ONNX Runtime. If that can't load the model, ever more edited forms of it are tried, and
finally `onnx.reference`. The report says which was used.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.loaded_model import Engine, LoadedModel
from glowbridge.graph.noise import CALL_SEED
from glowbridge.graph.onnx_runtime.session import RunError, Session, guarded
from glowbridge.graph.recurrence import DYNAMIC_LSTM
from glowbridge.verify.comparison.tolerance import Trials
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sampler
from glowbridge.verify.references import engines, model_edits
from glowbridge.verify.references.engines import EngineSession
from glowbridge.verify.references.integrity import AlteredModel, require_unaltered

_Loader = Callable[[onnx.ModelProto, Engine], EngineSession]


@dataclass(frozen=True)
class Reference:
    """A way to compute the expected outputs.

    `run` takes all of the bundle's inputs, ignores those that it lacks, and raises `RunError`
    if it can't take them.
    """

    description: str
    run: Callable[[Arrays], Arrays]
    note: str | None = None  # Why this is not the model as the user gave it, if it isn't.
    exact: frozenset[str] = frozenset()  # The outputs that must match bit for bit.
    # Measures a call's rounding noise. Only the layer-by-layer reference of a quantized model has
    # this.
    layerwise_trials: Callable[[Arrays], Trials] | None = None
    # This is None if PyTorch or TensorFlow runs the model.
    opened: "ReferenceSession | None" = None


@dataclass(frozen=True)
class ReferenceSession:
    """An ONNX model that is loaded in an engine, and how the report describes it."""

    session: EngineSession
    description: str
    note: str | None
    # The model with the user's layers, or None if the normalized model is used instead.
    model: onnx.ModelProto | None
    engine: Engine = "onnxruntime"

    @property
    def full_description(self) -> str:
        return f"{engines.engine_name(self.engine)} on {self.description}"

    def with_model(self, model: onnx.ModelProto, loaded: LoadedModel) -> "ReferenceSession":
        """A session for an edited form of the model, in the same engine."""
        return replace(self, session=engines.load(model, self.engine, loaded.network))

    def feeds(self, loaded: LoadedModel, arrays: Arrays) -> Arrays:
        """Convert the bundle's inputs into the session's."""
        if self.model is None:
            return arrays
        return {**loaded.to_model_layout(arrays), **constant_inputs(loaded)}

    def run(self, loaded: LoadedModel, arrays: Arrays) -> Arrays:
        outputs = self.session.run(self.feeds(loaded, arrays))
        return outputs if self.model is None else loaded.to_bundle_layout(outputs)


def original_reference(loaded: LoadedModel) -> Reference:
    """The user's model in its own framework, or else the closest ONNX form that loads."""
    source = loaded.source
    # TensorFlow can't be given the bundle's noise.
    if source.run_original is None or (loaded.network.noise and source.kind == "tensorflow"):
        return _as_reference(open_closest(loaded), loaded)
    framework = "PyTorch" if source.kind == "pytorch" else "TensorFlow"
    caveat = " with float recurrent layers" if source.run_rounded else ""
    return framework_reference(framework + caveat, source.run_original, loaded)


def framework_reference(
    description: str, run_module: Callable[[Arrays], dict[str, Array]], loaded: LoadedModel
) -> Reference:
    """A reference from a function that runs the model in its own framework."""

    def run(arrays: Arrays) -> Arrays:
        return loaded.to_bundle_layout(guarded(run_module, feeds_of_original(loaded, arrays)))

    return Reference(description, run)


def feeds_of_original(loaded: LoadedModel, arrays: Arrays) -> Arrays:
    """Convert the bundle's inputs into those of the model in its own framework."""
    own = {name: array for name, array in arrays.items() if name not in loaded.lifted}
    if noise := loaded.network.noise:
        own[CALL_SEED] = np.array(noise.seed_of(arrays), object)
    return {**loaded.to_model_layout(own), **constant_inputs(loaded)}


def stateful_reference(loaded: LoadedModel, given: Reference) -> Reference:
    """A reference that takes and returns every state tensor. That is `given` if it already does."""
    return _as_reference(open_with_state(loaded), loaded) if loaded.lifted else given


def any_length_reference(loaded: LoadedModel) -> Reference:
    """The ONNX model without its declared shapes. Raises `RunError` if that doesn't load."""
    closest, (_, caveat) = open_closest(loaded), _comparable(loaded.source.proto)
    assert closest.model is not None
    opened = closest.with_model(model_edits.with_dynamic_shapes(closest.model), loaded)
    description = f"the model with its length left open{caveat}"
    return _as_reference(replace(opened, description=description, note=None), loaded)


def open_with_state(loaded: LoadedModel) -> ReferenceSession:
    """Load the ONNX model with its lifted state exposed, or else the normalized model."""
    given, caveat = _comparable(loaded.source.proto)
    for model, is_repaired, engine in _candidates(loaded, given):
        what = "export" if loaded.source.run_original else "original"
        what = "repaired model" if is_repaired else what
        description = f"the {what} with its state exposed{caveat}"
        if (exposed := model_edits.with_state_exposed(model, loaded.network)) is not None:
            with suppress(RunError):
                session = engines.load(exposed, engine, loaded.network)
                opened = ReferenceSession(session, description, None, exposed, engine)
                return opened if is_repaired else _require_runnable(opened, loaded)
    note = (
        "the original's state could not be exposed, so steps are compared with the normalized "
        "model, and only runs from the initial state with the original"
    )
    session = engines.open_normalized(loaded.network, loaded.engine)
    return ReferenceSession(session, "the normalized model", note, None, loaded.engine)


def open_closest(loaded: LoadedModel) -> ReferenceSession:
    """Load the ONNX model as given or, failing that, with the least edit that lets it run."""
    given, caveat = _comparable(loaded.source.proto)
    opened = _first_that_loads(loaded, given, partial(engines.load, network=loaded.network))
    return replace(opened, description=opened.description + caveat)


def open_for_timing(loaded: LoadedModel, threads: int = 1) -> ReferenceSession:
    """Load the model's own layers into ONNX Runtime with optimizations on, for `bench`."""

    def optimized(model: onnx.ModelProto, engine: Engine) -> Session:
        if engine != "onnxruntime":
            raise RunError("only ONNX Runtime is timed")
        return Session(model, optimize=True, threads=threads)

    try:
        return _first_that_loads(loaded, loaded.source.proto, optimized)
    except RunError as refusal:
        note = f"{refusal}, so it runs the normalized model"
    session = engines.open_network(loaded.network, optimize=True, threads=threads)
    return ReferenceSession(session, "the normalized model", note, None)


def _first_that_loads(
    loaded: LoadedModel, given: onnx.ModelProto, loader: _Loader
) -> ReferenceSession:
    cause, own = None, loaded.source.description
    for model, is_repaired, engine in _candidates(loaded, given):
        if is_repaired:
            description, instead = "the repaired model", " with its repairs, and no other change"
        elif model is not given:
            description, instead = "the relabelled model", " labelled with older versions"
        else:
            description, instead = own, ""
        note = cause and f"{cause}, so {engines.engine_name(engine)} runs it{instead}"
        try:
            opened = ReferenceSession(loader(model, engine), description, note, model, engine)
            return opened if is_repaired else _require_runnable(opened, loaded)
        except RunError as refusal:
            cause = cause or f"{engines.engine_name(engine)} can't load {own} ({refusal})"
    raise RunError(cause)


def _comparable(given: onnx.ModelProto) -> tuple[onnx.ModelProto, str]:
    """Return the model that a bundle should equal, and a suffix for its description."""
    model = model_edits.with_float_lstms(given)
    return model, "" if model is given else f", but with float LSTMs for {DYNAMIC_LSTM}"


def _candidates(
    loaded: LoadedModel, given: onnx.ModelProto
) -> Iterator[tuple[onnx.ModelProto, bool, Engine]]:
    """Yield ever more edited forms of the model, with whether each is repaired and its engine."""
    engine, repair = loaded.engine, loaded.network.repair
    is_repaired = repair is not None
    if engine != "onnx.reference":
        yield given, False, engine
        yield model_edits.with_oldest_versions(given), False, engine
    model = repair(given) if repair else given
    if is_repaired:
        require_unaltered(given, model, "repairing")
    if is_repaired and engine != "onnx.reference":
        yield model, True, engine
        yield model_edits.with_oldest_versions(model), True, engine
    yield model, is_repaired, "onnx.reference"


def _require_runnable(opened: ReferenceSession, loaded: LoadedModel) -> ReferenceSession:
    """Return `opened` if it accepts some input, and otherwise raise `RunError`.

    ONNX Runtime loads some models that need repair, and then rejects every input.
    """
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
            dims = {k: size for k, size in loaded.options.dims.items() if isinstance(size, int)}
            shape = [max(d.dim_value, 0) or dims.get(d.dim_param, -1) for d in tensor.shape.dim]
        if value.ndim != len(shape) and tensor.HasField("shape"):  # A flag's value is flat.
            value = value.reshape([1] * len(shape) if value.size == 1 else shape)
        constants[declared.name] = value
    return constants


def _as_reference(opened: ReferenceSession, loaded: LoadedModel) -> Reference:
    run = partial(opened.run, loaded)
    return Reference(opened.full_description, run, opened.note, opened=opened)
