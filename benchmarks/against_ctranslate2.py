"""Times T5 and Whisper beside CTranslate2, in float and in int8, on one thread.

    python benchmarks/against_ctranslate2.py OUT t5
    python benchmarks/against_ctranslate2.py OUT whisper SPEECH.wav...

The WAV files are as for `encoder_decoders.py`. A bundle or a converted model that is in OUT is used
again. The bundle's time is from a text or samples to a text. CTranslate2 is given its tokens or its
log-mel features, and its result is decoded after the clock has stopped.
"""

import sys
import time
from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np
import transformers
from encoder_decoders import T5, WHISPER, samples_of, sentences
from huggingface import compiled

import glowbridge

# CTranslate2's compute types, each with the flags of the bundle that it is compared with.
FORMS = {"float32": (), "int8": ("--quantize=weights",)}
TURNS = 3


def opened(out, model, engine):
    """Yields each form's name, its bundle and its CTranslate2 model."""
    folder = out / f"{model.rpartition('/')[2]}.ctranslate2"
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(folder))
    for form, flags in FORMS.items():
        peer = engine(str(folder), compute_type=form, inter_threads=1, intra_threads=1)
        yield form, glowbridge.load(compiled(out, model, *flags)), peer


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def compare(title, pairs, decode):
    """`pairs` has the bundle's call and the peer's for each input. They take turns."""
    times, same = [], 0
    for pair in pairs:
        turns = [[timed(call) for call in pair] for _ in range(TURNS)]
        times.append(np.median([[seconds for seconds, _ in turn] for turn in turns], axis=0))
        (_, text), (_, tokens) = turns[0]
        same += text == decode(tokens)
    ours, its = np.mean(times, axis=0) * 1e3
    print(
        f"{title}: {ours:.0f} ms against {its:.0f} ms ({its / ours:.2f} x); "
        f"{same} of {len(times)} texts are the same",
        flush=True,
    )


def translations(out):
    tokenizer, lines = transformers.AutoTokenizer.from_pretrained(T5), sentences()[::11]
    sources = [tokenizer.convert_ids_to_tokens(tokenizer.encode(line)) for line in lines]

    def translate(peer, source, beams):
        return peer.translate_batch([source], beam_size=beams)[0].hypotheses[0]

    for form, bundle, peer in opened(out, T5, ctranslate2.Translator):
        for beams in (1, 4):
            ours = [partial(bundle.generate, line, beams=beams) for line in lines]
            its = [partial(translate, peer, source, beams) for source in sources]
            title = f"{T5}, {form}, --beams {beams}"
            compare(title, zip(ours, its, strict=True), tokenizer.convert_tokens_to_string)


def transcripts(out, *files):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    clips = [samples_of(file).astype(np.float32) for file in files]
    features = [
        processor(x, sampling_rate=16000, return_tensors="np").input_features for x in clips
    ]

    def transcribe(peer, bands):
        """Like the bundle, this runs the encoder once and detects the language."""
        encoded = peer.encode(ctranslate2.StorageView.from_array(np.ascontiguousarray(bands)))
        language, _ = peer.detect_language(encoded)[0][0]
        start = ["<|startoftranscript|>", language, "<|transcribe|>", "<|notimestamps|>"]
        return peer.generate(encoded, [start], beam_size=1)[0].sequences_ids[0]

    for form, bundle, peer in opened(out, WHISPER, ctranslate2.models.Whisper):
        ours = [partial(bundle.transcribe, clip) for clip in clips]
        its = [partial(transcribe, peer, bands) for bands in features]
        compare(f"{WHISPER}, {form}", zip(ours, its, strict=True), processor.decode)


if __name__ == "__main__":
    folder, case, *rest = sys.argv[1:]
    {"t5": translations, "whisper": transcripts}[case](Path(folder).resolve(), *rest)
