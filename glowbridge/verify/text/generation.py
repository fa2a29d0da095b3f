"""Checks a bundle's generating functions against decoding in NumPy, from its own scores."""

from functools import cache
from typing import Any

import numpy as np

from glowbridge import runtime
from glowbridge.bundle.checksums import checksum
from glowbridge.bundle.file_names import encoder_file
from glowbridge.bundle.generation import Generation
from glowbridge.bundle.manifest import Manifest
from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.scratch import scratch_folder
from glowbridge.options.text import EncoderInput
from glowbridge.text.sample_texts import TextSampler
from glowbridge.verify.comparison.comparator import Mismatch
from glowbridge.verify.text.decoding import Ids, ReferenceDecoder, Scores, log_softmax
from glowbridge.verify.text.tensor_calls import TensorCalls

_BEAM_TOKENS = 3  # With fewer, no beam would have to be put back into the cache.
_PREDICTIONS = 2
_SOURCE_TOKENS = 7


def check_generation(calls: TensorCalls, new_tokens: int) -> None:
    """Generate up to `new_tokens` from a sample prompt, and raise `Mismatch` on a difference."""
    text, manifest = calls.text, calls.bundle.manifest
    library = calls.library(manifest.name)
    given: Arrays = {}
    prompt: Any
    if text.source is not None:
        prompt, given = _source(calls, text.source)
        choices = text.source.first_tokens
    elif text.first_token is not None:
        prompt, given = _encoded(calls)
        choices = ((text.first_token,),)
    else:
        prompt, ids = TextSampler(library).sample(2)
        choices = tuple((index,) for index in ids)
    room = manifest.capacity - len(choices) if manifest.capacity else max(new_tokens, _BEAM_TOKENS)
    count = min(new_tokens, room)
    if not choices or count < 1:
        return
    generation = text.generation or Generation()

    @cache
    def logits_after(ids: Ids) -> Scores:
        assert text.scores is not None
        rows = calls.run(ids, given)[text.scores].reshape(len(calls.blocks(ids)[-1].ids), -1)
        scores = rows[-1, : text.vocabulary]
        with np.errstate(divide="ignore"):
            return np.log(scores) if generation.probabilities else scores

    start: Ids = ()
    for each in choices:
        start += (each[logits_after(start)[[*each]].argmax()] if len(each) > 1 else each[0],)
    generate = calls.bundle.transcribe if text.transcribes else calls.bundle.generate

    def check_text(count: int, beams: int) -> None:
        chosen = {"max_tokens": count, "temperature": 0, "beams": beams}
        settings = generation.settings.model_copy(update=chosen)
        decoder = ReferenceDecoder(
            logits_after, start, settings, generation.rules, text.stop_tokens
        )
        if (new := decoder.greedy() if beams == 1 else decoder.beam_search()) is None:
            return
        actual = generate(prompt, count, temperature=0, beams=beams)
        whole, known = library.decode([*start, *new]), library.decode(start)
        # With byte fallback, a bad new byte also spoils the bytes at the prompt's end.
        wanted = whole.removeprefix(known) if whole.startswith(known) else library.decode(new)
        # At the start of a text, the library leaves out a joining space, and keeps a piece's "##".
        if actual.lstrip(" #") != wanted.lstrip(" #"):
            raise Mismatch(
                f"for the prompt {prompt!a:.100} and {beams} beam{'s' * (beams > 1)} it generates "
                f"{actual!a:.100}, and its scores give {wanted!a:.100}"
            )

    check_text(count, beams=1)
    if text.generation is not None:
        if new_tokens >= _BEAM_TOKENS or generation.settings.beams > 1:
            check_text(min(room, _BEAM_TOKENS), beams=2)
        if not text.transcribes:
            _check_next_tokens(calls, prompt, logits_after(start))


def _check_next_tokens(calls: TensorCalls, prompt: str, logits: Scores) -> None:
    """It compares probabilities and not ids, since tokens that tie may come in either order."""
    chances = np.exp(log_softmax(logits))
    found = calls.bundle.next_tokens(prompt, _PREDICTIONS)
    actual = [token.probability for token in found]
    for wanted in (np.sort(chances)[::-1][: len(found)], chances[[token.id for token in found]]):
        if not found or not np.allclose(actual, wanted, rtol=1e-2, atol=1e-6):
            raise Mismatch(
                f"for the prompt {prompt!a:.100} the next tokens have the probabilities {actual}, "
                f"and its scores give {wanted.tolist()}"
            )


def _source(calls: TensorCalls, source: EncoderInput) -> tuple[str | Array, Arrays]:
    """A sample text or sound, and the encoder's input for it."""
    tensor = calls.feeder.tensors[source.name]
    most = tensor.shape[1]
    if source.sampling_rate:
        noise = np.random.default_rng(0).normal(0, 0.1, most // 3).astype(np.float32)
        return noise, {source.name: np.pad(noise, (0, most - noise.size))[None]}
    sampler = TextSampler(calls.library(calls.bundle.manifest.name))
    prompt, ids = sampler.sample(min(_SOURCE_TOKENS, most // 2))
    return prompt, {source.name: np.array([ids], tensor.dtype)}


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
