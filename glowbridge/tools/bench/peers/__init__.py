"""The other runtimes that a bundle is timed against. A new one is a module and a line below."""

from collections.abc import Iterator
from importlib.util import find_spec

from glowbridge.core.arrays import Arrays
from glowbridge.graph.onnx_runtime.session import RunError, guarded
from glowbridge.tools.bench.peers import litert, onnx_runtime, open_vino
from glowbridge.tools.bench.peers.peer import BenchCase, Peer
from glowbridge.verify.comparison.tolerance import relative_error

__all__ = ["BenchCase", "Peer", "open_peers"]

# These are fractions of an output's largest value. Runtimes round quantized models differently.
_NOTE_THRESHOLD, _EXCLUSION_THRESHOLD = 0.01, 0.25


def open_peers(case: BenchCase, expected: Arrays) -> tuple[list[Peer], list[str]]:
    """Return the peers whose outputs are close to `expected`, and notes about the others.

    ONNX Runtime is always first. This raises `RunError` if it rejects the inputs.
    """
    baseline = onnx_runtime.prepare(case)
    peers, notes = [], [case.opened.note] if case.opened.note else []
    for peer in (baseline, *_others(case, notes)):
        error = _error(peer, case, expected)
        gap = f"outputs differ from the bundle's by up to {error:.0%} of their largest value"
        if error > _EXCLUSION_THRESHOLD and peer is not baseline:
            notes.append(f"{peer.name} is left out: its {gap}")
            continue
        if error > _NOTE_THRESHOLD:
            notes.append(f"{peer.name}'s {gap}")
        peers.append(peer)
    return peers, notes


def _others(case: BenchCase, notes: list[str]) -> Iterator[Peer]:
    """Yield each optional runtime that can load the model, and add a note for each that can't."""
    optional = [("OpenVINO", open_vino.prepare)] if find_spec("openvino") else []
    optional += [("LiteRT", litert.prepare)] if case.tflite else []
    for title, prepare in optional:
        try:
            yield guarded(prepare, case)
        except RunError as refusal:
            notes.append(f"{title} is left out: {refusal}")


def _error(peer: Peer, case: BenchCase, expected: Arrays) -> float:
    outputs = peer.outputs or {}
    if case.opened.model is not None:
        outputs = case.loaded.to_bundle_layout(outputs)
    shared = outputs.keys() & expected.keys()
    return max((relative_error(outputs[name], expected[name]) for name in shared), default=0)
