"""Checks greedy `generate` against a Python loop that takes the argmax of the bundle's scores."""

from glowbridge import runtime
from glowbridge.bundle.checksums import checksum
from glowbridge.bundle.file_names import encoder_file
from glowbridge.bundle.manifest import Manifest
from glowbridge.core.arrays import Arrays
from glowbridge.core.scratch import scratch_folder
from glowbridge.text.sample_texts import TextSampler
from glowbridge.verify.comparison.comparator import Mismatch
from glowbridge.verify.text.tensor_calls import TensorCalls


def check_generation(calls: TensorCalls, new_tokens: int) -> None:
    """Generate up to `new_tokens` from a sample prompt, and raise `Mismatch` on a difference."""
    text, manifest = calls.text, calls.bundle.manifest
    library = calls.library(manifest.name)
    given: Arrays = {}
    if text.first_token is None:
        prompt, start = TextSampler(library).sample(2)
    else:
        prompt, given = _encoded(calls)
        start = [text.first_token]
    count = min(new_tokens, (manifest.capacity or len(start) + new_tokens) - len(start))
    if not start or count < 1:
        return
    assert text.scores is not None
    ids = list(start)
    for _ in range(count):
        rows = calls.run(ids, given)[text.scores].reshape(len(calls.blocks(ids)[-1].ids), -1)
        token = int(rows[-1, : text.vocabulary].argmax())
        if token in (text.stop_token, *text.other_stop_tokens):
            break
        ids.append(token)
    actual = calls.bundle.generate(prompt, count)
    wanted = library.decode(ids).removeprefix(library.decode(start))
    # At the start of a text, the library leaves out a joining space, and keeps a piece's "##".
    if actual.lstrip(" #") != wanted.lstrip(" #"):
        raise Mismatch(
            f"for the prompt {prompt!a:.100} it generates {actual!a:.100}, "
            f"and its scores give {wanted!a:.100}"
        )


def _encoded(calls: TensorCalls) -> tuple[str, Arrays]:
    """A sample text, and the tensors that a translator's encoder gives its decoder for it."""
    encoder = _load_encoder(calls)
    prompt, _ = TextSampler(calls.library(encoder.manifest.name)).sample_for(encoder.manifest)
    tensors = encoder._tensors_after(prompt)
    return prompt, {
        name: tensors[role.argument].reshape(calls.feeder.tensors[name].shape)
        for name, role in calls.text.roles.items()
        if role.kind == "encoder"
    }


def _load_encoder(calls: TensorCalls) -> runtime.Bundle:
    """Load the encoder as a bundle of its own, with the translator's headers."""
    translator = calls.bundle.manifest
    encoder = Manifest.model_validate_json(calls.read(encoder_file(translator.name)))
    names = encoder.checksums.keys() & translator.checksums.keys()
    # A newer header may include one that the encoder's release lacked.
    names |= {name for name in translator.checksums if name.startswith("glowbridge_")}
    files = {name: calls.read(name) for name in names}
    checksums = {name: checksum(contents) for name, contents in files.items()}
    manifest = f"{encoder.name}.json"
    files[manifest] = encoder.model_copy(update={"checksums": checksums}).to_json()
    with scratch_folder(files) as folder:
        return runtime.load(folder / manifest)
