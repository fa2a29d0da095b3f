"""One bundle against its peers, on one thread and the same input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from glowbridge.bundle.manifest import Memory
from glowbridge.core.errors import InputError, ModelError
from glowbridge.core.progress import Progress, silent
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.options import BuildOptions
from glowbridge.runtime import Bundle
from glowbridge.tools.bench.peers import BenchCase, Peer, open_peers
from glowbridge.tools.bench.profiler import Breakdown, Profiler
from glowbridge.tools.bench.timers import TURNS, Timer, median_seconds
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sampler
from glowbridge.verify.references.loading import open_for_timing

_REBUILT_DIFFERENTLY = (
    "the layers are those of a new build, whose calls differ from this bundle's: "
    "it was compiled with --unroll, or by another version"
)


@dataclass(frozen=True)
class BenchOptions:
    """What to time beside the bundle and the runtimes that are installed."""

    other_bundles: Mapping[str, Bundle] = field(
        default_factory=dict
    )  # by the name of what made them
    tflite: Path | None = None  # the same model for LiteRT
    layers: BuildOptions | None = None  # how to build the model again, to time each layer
    notes: tuple[str, ...] = ()


class PeerTime(BaseModel):
    name: str
    seconds: float  # of one call, without `overhead_seconds`
    overhead_seconds: float  # of one call of an empty model
    speedup: float  # above 1 where the bundle is faster
    memory: Memory | None  # of a peer that is a bundle too


class Benchmark(BaseModel):
    name: str
    target: str
    turns: int
    seconds: float  # of one call of the entry point
    memory: Memory
    peers: tuple[PeerTime, ...]
    layers: Breakdown | None
    notes: tuple[str, ...]


def bench_bundle(
    bundle: Bundle, loaded: LoadedModel, options: BenchOptions, progress: Progress = silent
) -> Benchmark:
    progress("loading the peers")
    case, peers, notes = _prepare(bundle, loaded, options)
    own = bundle._time_calls
    timers = [own, *(timer for peer in peers for timer in (peer.model, peer.empty) if timer)]
    profiler = None
    if options.layers:
        profiler = Profiler(loaded.network, options.layers, case.inputs, progress)
        timers += profiler.timers
        if profiler.probed.plan != bundle.manifest.plan:
            notes.append(_REBUILT_DIFFERENTLY)
    medians = median_seconds(timers, progress)
    return Benchmark(
        name=bundle.manifest.name,
        target=bundle.manifest.target,
        turns=TURNS,
        seconds=medians[own],
        memory=bundle.manifest.memory,
        peers=tuple(_time_of(peer, medians, medians[own]) for peer in peers),
        layers=profiler.breakdown(medians) if profiler else None,
        notes=(*options.notes, *notes),
    )


def _time_of(peer: Peer, medians: Mapping[Timer, float], own: float) -> PeerTime:
    overhead = medians[peer.empty] if peer.empty else 0
    net = max(medians[peer.model] - overhead, 0)
    return PeerTime(
        name=peer.name,
        seconds=net,
        overhead_seconds=overhead,
        speedup=net / own,
        memory=peer.memory,
    )


def _prepare(
    bundle: Bundle, loaded: LoadedModel, options: BenchOptions
) -> tuple[BenchCase, list[Peer], list[str]]:
    """Give the bundle and its peers the first sample that it and ONNX Runtime both take."""
    for sample in Sampler(loaded).samples(PATTERN_COUNT):
        try:
            expected = bundle.run(sample.arrays)
            opened = open_for_timing(loaded)
            case = BenchCase(loaded, opened, {**loaded.resets, **sample.arrays}, options.tflite)
            peers, notes = open_peers(case, expected)
            for name, other in options.other_bundles.items():
                other.run(sample.arrays)
                peers.append(Peer(name, other._time_calls, memory=other.manifest.memory))
            return case, peers, notes
        except (RunError, InputError) as error:
            cause = error
    raise ModelError(f"found no input on which to time {bundle.manifest.name}: {cause}")
