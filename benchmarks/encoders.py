"""Times transformer encoders against ONNX Runtime and OpenVINO, side by side on one thread.

    python benchmarks/encoders.py OUT [minilm] [distilbert] [vit] [minilm-int8] [--tokens N ...]

Each model is compiled twice, from its Hugging Face folder and from ONNX. A text model's bundles
take 1 to 256 tokens, and the peers get the same ONNX file at the true length. The exports and
bundles that are in OUT already are used again. `minilm-int8` is a published, dynamically quantized
ONNX file, so it has no folder.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import glowbridge
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.tools.bench.peers import onnx_runtime, open_vino
from glowbridge.tools.bench.timers import median_seconds

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "distilbert": (
        "distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
}
QUANTIZED = {"minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")}
CAPACITY = 256


def example(case, tokens):
    """Seeded inputs, under the names of both the folder's bundle and the ONNX file."""
    random = np.random.default_rng(0)
    if case == "vit":
        pixels = random.integers(0, 256, (1, 224, 224, 3), np.uint8)
        values = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)) / np.float32(127.5) - 1
        return {"pixels": pixels, "pixel_values": values}
    ids = random.integers(1000, 30000, (1, tokens))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def exported(out, case):
    """The model as ONNX, with plain attention, which is the form that both peers fuse."""
    path = out / f"{case}.onnx"
    if not path.exists():
        import torch
        import transformers

        name, loader = MODELS[case]
        model = getattr(transformers, loader).from_pretrained(name, attn_implementation="eager")
        names = ["pixel_values"] if case == "vit" else ["input_ids", "attention_mask"]

        class FirstOutput(torch.nn.Sequential):
            def forward(self, *inputs):
                return self[0](**dict(zip(names, inputs, strict=True)))[0]

        inputs = tuple(torch.from_numpy(example(case, 16)[name]) for name in names)
        axes = None if case == "vit" else {name: {1: "seq"} for name in names}
        settings = {"input_names": names, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(FirstOutput(model).eval(), inputs, path, dynamo=False, **settings)
    return path


def compiled(folder, model, **flags):
    if not (folder / "net.json").exists():
        glowbridge.compile(model, output=folder, name="net", verify=False, **flags)
    return glowbridge.load(folder)


def compare(case, bundles, model, session, tokens):
    """Prints one row, and returns each bundle's speed over the faster peer."""
    inputs = example(case, tokens)
    feeds = session.select(inputs)
    results = [b.run({t.name: inputs[t.name] for t in b.manifest.inputs}) for b in bundles]
    expected = next(iter(session.run(feeds).values()))
    # In a quantized model, a value that rounds the other way changes everything after it.
    limit = 0.1 * np.abs(expected).max() if case in QUANTIZED else 1e-3
    np.testing.assert_allclose(next(iter(results[-1].values())), expected, atol=limit)
    peers = [onnx_runtime.bound_timer(session, feeds), open_vino.compiled_timer(model, feeds)[0]]
    times = list(median_seconds([*(bundle._time_calls for bundle in bundles), *peers]).values())
    leads = [min(times[-2:]) / own for own in times[:-2]]
    blank = [""] * (2 - len(bundles))
    cells = [*blank, *(f"{1e3 * x:.2f}" for x in times), *blank, *(f"{x:.2f}" for x in leads)]
    print(f"| {case} | {tokens} | {' | '.join(cells)} |", flush=True)
    return leads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*", default=[*MODELS, *QUANTIZED])
    parser.add_argument("--tokens", nargs="*", type=int, default=[8, 32, 128, 256])
    arguments = parser.parse_args()
    out, text_leads = arguments.out, []
    out.mkdir(exist_ok=True)
    print("| Model | Tokens | Folder, ms | ONNX, ms | ONNX Runtime | OpenVINO | Leads | |")
    for case in arguments.cases:
        is_text = case != "vit"
        if case in QUANTIZED:
            path = hf_hub_download(*QUANTIZED[case])
            flags = {"dim": {"batch_size": 1, "sequence_length": f"1..{CAPACITY}"}}
            sources = {"onnx": path}
        else:
            path = exported(out, case)
            flags = {"dim": {"seq": f"1..{CAPACITY}"}} if is_text else {}
            sources = {"folder": MODELS[case][0], "onnx": path}
        bundles = [compiled(out / f"{case}-{kind}", x, **flags) for kind, x in sources.items()]
        if arguments.tokens:
            model = onnx.load(path)
            session = Session(model, optimize=True)
            lengths = arguments.tokens if is_text else [197]
            leads = [compare(case, bundles, model, session, tokens) for tokens in lengths]
            text_leads += leads if is_text and case in MODELS else []
    for kind, leads in zip(("folder", "ONNX"), zip(*text_leads, strict=True), strict=False):
        print(f"geometric mean over the texts, from {kind}: {statistics.geometric_mean(leads):.2f}")


if __name__ == "__main__":
    main()
