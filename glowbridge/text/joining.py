"""Joins an encoder's bundle to the decoder that is being compiled."""

from dataclasses import dataclass
from pathlib import Path

from glowbridge.bundle.folder import folder_of, read_file, reading
from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.errors import BlockedError, Blocker, UsageError


@dataclass(frozen=True)
class Encoder:
    manifest: Manifest
    files: dict[str, bytes]  # which the decoder's bundle takes in, to stand alone


def read_encoder(path: Path) -> Encoder:
    with reading(path) as manifest:
        if manifest.text is None or manifest.text.encoder is not None:
            raise UsageError(
                f"--encoder {path} is no encoder of text; compile the encoder with --tokenizer FILE"
            )
        # Only the encoder's own manifest leads to its models, and older ones hold their metadata.
        names = [name for name in manifest.checksums if not name.endswith(".onnx")]
        files = {name: read_file(folder_of(path), manifest, name) for name in names}
    return Encoder(manifest, files)


def join(encoder: Manifest, decoder: Manifest) -> list[tuple[Tensor, Tensor]]:
    """Pairs of an encoder's tensor and the decoder's input that it fills."""
    if encoder.name.upper() == decoder.name.upper():
        raise UsageError(f"the encoder is called {encoder.name!r} too; pass another --name")
    if encoder.target != decoder.target:
        raise UsageError(f"the encoder is built for another CPU; pass --target {encoder.target}")
    pairs = [(_source(encoder, decoder, tensor), tensor) for tensor in decoder.inputs]
    joined = [(source, tensor) for source, tensor in pairs if source is not None]
    if not joined:
        cause = f"none has the type and size of an output of {encoder.name!r}"
        remedy = "Compile both with --shape flags that agree"
        raise BlockedError([Blocker("the decoder's inputs", cause, remedy)])
    return joined


def _source(encoder: Manifest, decoder: Manifest, wanted: Tensor) -> Tensor | None:
    """By name, or else the only output that fits. State is taken from state, where there is any."""
    state_inputs = {state.output: state.input for state in encoder.states}
    fitting = [tensor for tensor in encoder.outputs if _layout(tensor) == _layout(wanted)]
    named = [t for t in fitting if wanted.name in (t.name, state_inputs.get(t.name))]
    named += [
        tensor
        for tensor in encoder.inputs
        if wanted.name == f"encoder_{tensor.name}" and _layout(tensor) == _layout(wanted)
    ]
    if named:
        return named[0]
    is_state = any(state.input == wanted.name for state in decoder.states)
    fitting = [tensor for tensor in fitting if (tensor.name in state_inputs) == is_state] or fitting
    rivals = [tensor for tensor in decoder.inputs if _layout(tensor) == _layout(wanted)]
    if fitting and (len(fitting) > 1 or len(rivals) > 1):
        names = ", ".join(repr(tensor.name) for tensor in fitting)
        cause = f"shapes don't settle whether it takes the encoder's {names}"
        remedy = "Give it and the encoder's output the same name"
        raise BlockedError([Blocker(f"input {wanted.name!r}", cause, remedy)])
    return fitting[0] if fitting else None


def _layout(tensor: Tensor) -> tuple[str, list[int]]:
    return tensor.dtype, [size for size in tensor.shape if size != 1]
