"""The model that `--quantize` makes, and the check of the float model that it was made from."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import onnx
import onnx_ir as ir

from glowbridge.bundle.folder import write_files
from glowbridge.core.progress import Progress
from glowbridge.core.scratch import scratch_folder
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.network import Network, State
from glowbridge.graph.quantization import io_quantization
from glowbridge.graph.source import Source
from glowbridge.graph.values import dtype_of
from glowbridge.normalize import make_step_network, normalize
from glowbridge.options import BuildOptions, ModelOptions
from glowbridge.pipeline.codegen import build_files, recipe_for
from glowbridge.targets import resolve_target
from glowbridge.verify import Verification, verify_bundle

_NO_STATE_DETECTION = ModelOptions(no_state=True)


@dataclass(frozen=True)
class QuantizedModel:
    """A QDQ model. `network` is `proto` normalized, with the original's state information."""

    proto: onnx.ModelProto
    network: Network
    name: str

    @classmethod
    def of(cls, original: LoadedModel, proto: onnx.ModelProto, kept_float: Iterable[str]) -> Self:
        model = normalize(proto, _NO_STATE_DETECTION).model
        whole = original.network.whole_signal or original.network
        states = tuple(_with_stored_reset(state, model.graph) for state in whole.states)
        network = replace(whole, model=model, states=states, kept_float=frozenset(kept_float))
        if stream := original.network.stream:
            slides = stream.window is not None
            network = make_step_network(network, stream.inputs, stream.block, slides=slides)
        return cls(proto, network, original.source.name)

    @property
    def loaded(self) -> LoadedModel:
        """The model to verify against. Its state is explicit, and it has the bundle's layout."""
        source = Source(self.proto, self.name, "onnx", description="the quantized model")
        return LoadedModel(source, _NO_STATE_DETECTION, _as_written(self.network))


def _with_stored_reset(state: State, graph: ir.Graph) -> State:
    """Quantizes the reset value of a state that `--int8-io` has made an integer one."""
    dtype = dtype_of(next(value for value in graph.inputs if value.name == state.input))
    if dtype == state.reset.dtype:
        return state
    return replace(state, reset=io_quantization(graph)[state.input].quantize(state.reset, dtype))


def _as_written(network: Network) -> Network:
    states = tuple(replace(state, lifted_from=None) for state in network.states)
    whole = network.whole_signal and _as_written(network.whole_signal)
    return replace(
        network, states=states, channels_last=frozenset(), repair=None, whole_signal=whole
    )


def verify_float_model(
    verification: Verification, own: LoadedModel, given: LoadedModel, progress: Progress
) -> Verification:
    """Extends a quantized bundle's verification to the stages before quantization.

    The bundle was only compared with the quantized model. So the float network that was quantized,
    `own`, is compiled too and verified against `given`.
    """
    if verification.status == "failed":
        return verification
    with host_build(own, progress) as (folder, build):
        recipe = recipe_for(lambda: own, build)
        before = verify_bundle(
            folder, given, recipe=recipe, progress=progress, ships=False, has_shipped_twin=True
        )
    label = "before quantizing"
    checks = [
        check.model_copy(update={"name": f"{label}: {check.name}"}) for check in before.checks
    ]
    merged: dict[str, object] = {
        "checks": (*verification.checks, *checks),
        "notes": tuple(dict.fromkeys((*verification.notes, *before.notes))),
    }
    if before.status != "passed":
        merged.update(status=before.status, reason=f"{label}: {before.reason}", fault=before.fault)
    return verification.model_copy(update=merged)


@contextmanager
def host_build(loaded: LoadedModel, progress: Progress) -> Iterator[tuple[Path, BuildOptions]]:
    """Builds a bundle for the host in a temporary folder."""
    build = BuildOptions(target=resolve_target("host"))
    with scratch_folder() as scratch:
        write_files(build_files(loaded, build, progress, keeps_model=False), scratch)
        yield scratch, build
