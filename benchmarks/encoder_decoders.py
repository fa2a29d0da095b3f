"""Compiles T5 and Whisper by their ids, and compares each C++ program with transformers.

    python benchmarks/encoder_decoders.py OUT t5
    python benchmarks/encoder_decoders.py OUT whisper SPEECH.wav...

The WAV files hold one channel of 16-bit samples at 16 kHz. A bundle that is in OUT is used again.
"""

import itertools
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import transformers
from huggingface import built, compiled, printed

T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
OPENINGS = [
    "The committee said on Monday that",
    "My grandmother always believed that",
    "Do you really think that",
    "After three years of research, the scientists found that",
    "Nobody told us that",
]
ENDINGS = [
    "the train to Berlin would leave at 7:45?",
    "children learn languages faster than adults.",
    "the old bridge must be repaired before the winter!",
    "prices had risen by 12% since 2019.",
    "it isn't easy to find a good café in this part of town.",
    "water is more valuable than gold.",
    "the European Parliament should vote on the proposal, and that the Council should follow.",
    "she was right.",
    "the museum is closed on Sundays and public holidays.",
    "a small boat had been seen near the northern coast.",
]


def sentences():
    languages = itertools.cycle(["German", "French", "Romanian"])
    pairs = itertools.product(OPENINGS, ENDINGS)
    return [f"translate English to {next(languages)}: {' '.join(pair)}" for pair in pairs]


def samples_of(file):
    with wave.open(file) as reader:
        return np.frombuffer(reader.readframes(reader.getnframes()), "<i2") / 32768


def translations(out):
    lines = sentences()
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    for beams in (1, 4):
        same = 0
        for line, actual in zip(lines, printed(out, T5, lines, "--beams", str(beams)), strict=True):
            inputs = tokenizer(line, return_tensors="pt")
            ids = model.generate(**inputs, num_beams=beams, max_length=512)[0]
            same += compare(actual, tokenizer.decode(ids, skip_special_tokens=True))
        print(f"{T5}, --beams {beams}: {same} of {len(lines)} translations are the same")


def transcripts(out, *files):
    program = built(compiled(out, WHISPER), "net.main.cpp")
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    same = 0
    for file in files:
        samples = samples_of(file)
        ids = model.generate(**processor(samples, sampling_rate=16000, return_tensors="pt"))[0]
        done = subprocess.run(program, input=Path(file).read_bytes(), stdout=subprocess.PIPE)
        actual = done.stdout.decode().removesuffix("\n")
        print(f"{file}: {actual}")
        same += compare(actual, processor.decode(ids, skip_special_tokens=True))
    print(f"{WHISPER}: {same} of {len(files)} transcripts are the same")


def compare(actual, expected):
    if actual != expected:
        print(f"  the bundle:   {actual!r}\n  transformers: {expected!r}")
    return actual == expected


if __name__ == "__main__":
    folder, case, *rest = sys.argv[1:]
    {"t5": translations, "whisper": transcripts}[case](Path(folder).resolve(), *rest)
