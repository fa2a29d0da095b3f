"""Compares a decoder at 16, 8 and 4 bits with llama.cpp at the same width, on one thread.

    python benchmarks/llama_cpp_widths.py OUT LLAMA_BIN GGUF... [--model ID] [--text FILE]

LLAMA_BIN is the folder with `llama-bench` and `llama-perplexity`, built for this CPU. Each GGUF
file holds the same model, and its name ends in F16, Q8_0 or Q4_0. The model must be stored in 16
bits, which its bundle then keeps. A bundle that is in OUT is used again. With `--text`, this
compares the perplexities on that text instead of the times.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from chat import MODEL
from decoder import TOKENS, long_prompt, seconds
from huggingface import compiled

import glowbridge

BITS = {"F16": 16, "Q8_0": 8, "Q4_0": 4}
TURNS = 3
CONTEXT, CHUNKS = 512, 4


def llama_seconds(binaries, gguf, flash_attention):
    """The times of a prompt, and of as many tokens after it. They leave out choosing the tokens."""
    options = ["-m", gguf, "-t", 1, "-r", 1, "-fa", flash_attention, "-o", "json"]
    for test in (["-p", TOKENS, "-n", 0], ["-p", 0, "-n", TOKENS, "-d", TOKENS]):
        command = map(str, [binaries / "llama-bench", *options, *test])
        [result] = json.loads(subprocess.check_output([*command], stderr=subprocess.DEVNULL))
        yield result["avg_ns"] / 1e9


def bundle_seconds(bundle):
    """The same two times, from a text to a text."""
    prompt = long_prompt(bundle)

    def generate(count):
        bundle.generate(prompt, count, min_tokens=count, temperature=0, beams=1)

    generate(1)  # llama-bench warms up too.
    first = seconds(generate, 1)
    return first, seconds(generate, 1 + TOKENS) - first


def compare_times(bundle, binaries, gguf):
    """llama.cpp gets the better of its times with and without flash attention."""
    peers = [partial(llama_seconds, binaries, gguf, setting) for setting in (0, 1)]
    contenders = [partial(bundle_seconds, bundle), *peers]
    turns = [[[*contender()] for contender in contenders] for _ in range(TURNS)]
    medians = np.median(turns, axis=0)
    (first, rest), (its_first, its_rest) = medians[0], medians[1:].min(axis=0)
    return (
        f"first token {first * 1e3:.0f} ms against {its_first * 1e3:.0f} ms "
        f"({its_first / first:.2f} x); {TOKENS / rest:.1f} tokens a second against "
        f"{TOKENS / its_rest:.1f} ({its_rest / rest:.2f} x)"
    )


def llama_perplexity(binaries, gguf, text):
    """Returns the perplexity, and the chunks of tokens that llama.cpp says it was measured on."""
    with tempfile.NamedTemporaryFile() as logits:
        options = ["-m", gguf, "-f", text, "-t", 1, "-c", CONTEXT, "--chunks", CHUNKS]
        command = [binaries / "llama-perplexity", *options, "--save-all-logits", logits.name]
        printed = subprocess.check_output([*map(str, command)], stderr=subprocess.STDOUT, text=True)
        # The tokens follow an 8-byte mark, the context, the vocabulary and the number of chunks.
        tokens = np.fromfile(logits.name, np.int32, CHUNKS * CONTEXT, offset=20)
    return float(re.search(r"PPL = ([\d.]+)", printed)[1]), tokens.reshape(CHUNKS, CONTEXT)


def bundle_losses(bundle, tokens):
    """As in llama.cpp, the first half of a chunk is only context."""
    bundle.reset()
    for block in tokens[: CONTEXT // 2].reshape(-1, TOKENS):
        bundle.step(earlier_ids=[block[:-1]], input_ids=[block[-1:]])
    for position in range(CONTEXT // 2, CONTEXT - 1):
        logits = bundle.step(input_ids=[[tokens[position]]])["logits"].ravel().astype(float)
        yield np.logaddexp.reduce(logits) - logits[tokens[position + 1]]


def compare_perplexities(bundle, binaries, gguf, text):
    its, chunks = llama_perplexity(binaries, gguf, text)
    ours = math.exp(statistics.mean(x for chunk in chunks for x in bundle_losses(bundle, chunk)))
    return f"perplexity {ours:.3f} against {its:.3f} ({ours / its - 1:+.1%})"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path)
    given = parser.parse_args()
    compare = partial(compare_perplexities, text=given.text) if given.text else compare_times
    for gguf in given.files:
        [bits] = (bits for kind, bits in BITS.items() if gguf.stem.upper().endswith(kind))
        flags = ("--quantize=weights", f"--weight-bits={bits}") if bits < 16 else ()
        bundle = glowbridge.load(compiled(given.out.resolve(), given.model, *flags))
        print(f"{bits} bits: {compare(bundle, given.binaries, gguf)}", flush=True)


if __name__ == "__main__":
    main()
