"""Times a decoder's bundle beside transformers and ONNX Runtime, and compares their greedy tokens.

    python benchmarks/decoder.py MODEL_FOLDER BUNDLE_FOLDER

The bundle is what `glowbridge compile MODEL_FOLDER` makes. Each runtime has one thread. The first
line compares the time of a prompt with that of as many steps.
"""

import statistics
import sys
import time
from functools import partial

import numpy as np
import onnxruntime
import torch
import transformers
from tokenizers import Tokenizer

import glowbridge
from glowbridge.frontend.pytorch.export import quiet

PROMPT = "The history of the printing press begins"
TOKENS = 64
TURNS = 9


class GrowingStep(torch.nn.Module):
    """Takes any number of tokens and a cache of any length, as exports for ONNX Runtime do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, past):
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(input_ids=input_ids, cache=cache, logits_to_keep=1).logits
        return logits, *entries(cache)


def entries(cache):
    return [part for layer in cache.layers for part in (layer.keys, layer.values)]


def with_transformers(model, prompt, count):
    """Decode greedily in a bare loop, without the overhead of `generate`."""
    cache, ids, tokens = transformers.DynamicCache(), prompt, []
    for _ in range(count):
        logits = model(input_ids=torch.tensor([ids]), cache=cache, logits_to_keep=1).logits
        ids = [int(logits.argmax())]
        tokens += ids
    return tokens


def open_session(model, prompt):
    """Export the model, and return an ONNX Runtime session and an empty key-value cache."""
    cache, ids = transformers.DynamicCache(), torch.tensor([prompt])
    model(input_ids=ids, cache=cache)
    past = [entry.clone() for entry in entries(cache)]
    new, old = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    with quiet():
        program = torch.onnx.export(
            GrowingStep(model).eval(),
            (ids[:, :3], past),
            dynamic_shapes=({1: new}, [{2: old}] * len(past)),
            verbose=False,
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return session, [entry[:, :, :0].numpy() for entry in past]


def with_onnx_runtime(session, empty, prompt, count):
    """Decode greedily with I/O binding, so that the cache is not copied between steps."""
    ids_name, *past_names = (port.name for port in session.get_inputs())
    output_names = [port.name for port in session.get_outputs()]
    past, ids, tokens = map(onnxruntime.OrtValue.ortvalue_from_numpy, empty), prompt, []
    for _ in range(count):
        binding = session.io_binding()
        binding.bind_cpu_input(ids_name, np.array([ids]))
        for name, value in zip(past_names, past, strict=True):
            binding.bind_ortvalue_input(name, value)
        for name in output_names:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        logits, *past = binding.get_outputs()
        ids = [int(logits.numpy().argmax())]
        tokens += ids
    return tokens


def with_bundle(bundle, prompt, count):
    bundle.reset()
    ids, tokens = prompt, []
    for _ in range(count):
        logits = bundle.step(earlier_ids=[ids[:-1]], input_ids=[ids[-1:]])["logits"]
        ids = [int(logits.argmax())]
        tokens += ids
    return tokens


def seconds(function, count):
    start = time.perf_counter()
    function(count)
    return time.perf_counter() - start


def long_prompt(bundle):
    """A text of TOKENS tokens."""
    return bundle.decode(bundle.encode(f"{PROMPT}. " * TOKENS)[:TOKENS])


def print_prompt_ratio(bundle):
    """Compare a prompt of TOKENS tokens with as many steps, both through the text functions."""
    prompt = long_prompt(bundle)
    read = partial(bundle.generate, prompt, temperature=0, beams=1)
    write = partial(bundle.generate, PROMPT, temperature=0, beams=1)
    turns = [(seconds(read, 1), seconds(write, 1), seconds(write, TOKENS)) for _ in range(TURNS)]
    block, first, whole = map(statistics.median, zip(*turns, strict=True))
    steps = (whole - first) * TOKENS / (TOKENS - 1)
    print(
        f"A prompt of {len(bundle.encode(prompt))} tokens takes {block * 1e3:.0f} ms, and {TOKENS} "
        f"steps take {steps * 1e3:.0f} ms: {steps / block:.1f} times as long.\n",
        flush=True,
    )


@torch.no_grad()
def main(model_folder, bundle_folder):
    torch.set_num_threads(1)
    tokenizer = Tokenizer.from_file(f"{model_folder}/tokenizer.json")
    bundle, prompt = glowbridge.load(bundle_folder), tokenizer.encode(PROMPT).ids
    print_prompt_ratio(bundle)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    peers = {
        f"transformers {transformers.__version__}": partial(with_transformers, model, prompt),
        f"ONNX Runtime {onnxruntime.__version__}": partial(
            with_onnx_runtime, *open_session(model, prompt), prompt
        ),
    }

    generated = model.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False)
    expected = generated[0, len(prompt) :].tolist()
    for name, function in {**peers, "the bundle": partial(with_bundle, bundle, prompt)}.items():
        if function(TOKENS) != expected:
            sys.exit(f"{name} doesn't give the {TOKENS} tokens that transformers generates")
    if bundle.generate(PROMPT, TOKENS) != tokenizer.decode(expected):
        sys.exit("the bundle doesn't give the text that transformers generates")
    print(f"All give the same {TOKENS} greedy tokens: {tokenizer.decode(expected)!r}\n")

    contenders = {"glowbridge": partial(bundle.generate, PROMPT), **peers}
    times = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, function in contenders.items():
            times[name].append((seconds(function, 1), seconds(function, TOKENS)))
    print(f"| | tokens a second | first token, after {len(prompt)} of prompt | all {TOKENS} |")
    print("| --- | ---: | ---: | ---: |")
    for name, turns in times.items():
        first, whole = map(statistics.median, zip(*turns, strict=True))
        rate = (TOKENS - 1) / (whole - first)
        print(f"| {name} | {rate:.1f} | {first * 1e3:.0f} ms | {whole * 1e3:.0f} ms |")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
