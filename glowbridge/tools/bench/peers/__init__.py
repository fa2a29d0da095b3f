"""The runtimes that a bundle is timed against. A new one is a module and an entry below."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec

from glowbridge.core.arrays import Arrays
from glowbridge.graph.onnx_runtime.session import RunError, guarded
from glowbridge.tools.bench.peers import litert, onnx_runtime, open_vino
from glowbridge.tools.bench.peers.peer import Job, Peer
from glowbridge.verify.comparison.tolerance import relative_error

__all__ = ["Job", "Peer", "open_peers"]

# As shares of an output's largest value. Runtimes round differently in quantized models.
_WORTH_A_NOTE, _WRONG = 0.01, 0.25


def open_peers(job: Job, expected: Arrays) -> tuple[list[Peer], list[str]]:
    """The peers that compute about what is `expected`, and notes. ONNX Runtime is always first.

    Raises `RunError` if that one doesn't take the job's inputs.
    """
    baseline = onnx_runtime.prepare(job)
    peers, notes = [], [job.opened.note] if job.opened.note else []
    for peer in (baseline, *_others(job, notes)):
        error = _error(peer, job, expected)
        gap = f"outputs differ from the bundle's by up to {error:.0%} of their largest value"
        if error > _WRONG and peer is not baseline:
            notes.append(f"{peer.name} is left out: its {gap}")
            continue
        if error > _WORTH_A_NOTE:
            notes.append(f"{peer.name}'s {gap}")
        peers.append(peer)
    return peers, notes


def _others(job: Job, notes: list[str]) -> Iterator[Peer]:
    wanted: dict[str, Callable[[Job], Peer]] = {}
    if find_spec("openvino"):
        wanted["OpenVINO"] = open_vino.prepare
    if job.tflite:
        wanted["LiteRT"] = litert.prepare
    for title, prepare in wanted.items():
        try:
            yield guarded(prepare, job)
        except RunError as refusal:
            notes.append(f"{title} is left out: {refusal}")


def _error(peer: Peer, job: Job, expected: Arrays) -> float:
    outputs = peer.outputs or {}
    if job.opened.model is not None:
        outputs = job.loaded.to_bundle_layout(outputs)
    shared = outputs.keys() & expected.keys()
    return max((relative_error(outputs[name], expected[name]) for name in shared), default=0)
