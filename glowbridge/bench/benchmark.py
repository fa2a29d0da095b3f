"""One bundle against its peers, on one thread and the same input."""

from pydantic import BaseModel

from glowbridge.bench.peers import PEERS, Peer
from glowbridge.bench.turns import TURNS, median_seconds
from glowbridge.errors import InputError, ModelError
from glowbridge.progress import Progress, silent
from glowbridge.runtime import Bundle
from glowbridge.verify import Subject
from glowbridge.verify.inputs import PATTERN_COUNT, Sampler
from glowbridge.verify.sessions import Refused


class PeerTime(BaseModel):
    name: str
    seconds: float  # of one call, without `overhead_seconds`
    overhead_seconds: float  # of one call of an empty model
    speedup: float  # above 1 where the bundle is faster


class Benchmark(BaseModel):
    name: str
    target: str
    turns: int
    seconds: float  # of one call of the entry point
    peers: tuple[PeerTime, ...]
    notes: tuple[str, ...]


def bench_bundle(bundle: Bundle, subject: Subject, progress: Progress = silent) -> Benchmark:
    progress("loading the peers")
    peers = _prepare(bundle, subject)
    timers = [timer for peer in peers for timer in (peer.model, peer.empty)]
    own, *others = median_seconds([bundle._time_calls, *timers], progress)
    times = []
    for peer, whole, overhead in zip(peers, others[::2], others[1::2], strict=True):
        net = max(whole - overhead, 0)
        times.append(
            PeerTime(name=peer.name, seconds=net, overhead_seconds=overhead, speedup=net / own)
        )
    return Benchmark(
        name=bundle.manifest.name,
        target=bundle.manifest.target,
        turns=TURNS,
        seconds=own,
        peers=tuple(times),
        notes=tuple(peer.note for peer in peers if peer.note),
    )


def _prepare(bundle: Bundle, subject: Subject) -> list[Peer]:
    """Give the bundle and its peers the first sample that all of them take."""
    for sample in Sampler(subject).samples(PATTERN_COUNT):
        try:
            bundle.run(sample.arrays)
            return [prepare(subject, {**subject.resets, **sample.arrays}) for prepare in PEERS]
        except (Refused, InputError) as error:
            cause = error
    raise ModelError(f"found no input on which to time {bundle.manifest.name}: {cause}")
