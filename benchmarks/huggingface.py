"""Compiles Hugging Face models by their ids, and compares each C++ program with transformers.

    python benchmarks/huggingface.py OUT [CASE...]

The cases are the keys of `CASES`. A bundle that is in OUT already is used again. The models are
downloaded on first use.
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert-base-uncased-finetuned-sst-2-english"
ENTITIES = "dslim/bert-base-NER"
SENTENCES = [
    "Angela Merkel met the board of Siemens in São Paulo on 3 May.",
    "A dull, overlong film that wastes its cast.",
    "It's the best café in Zürich, and I'd happily go back!",
    "How many people live in Berlin?",
    "Berlin has 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Die Straße war naß, und niemand kam.",
    "Завтра в Москве будет снег.",
    "東京は日本の首都です。",
    "¿Dónde está la estación? 🙂",
    "مرحبا بالعالم",
]
EIGHT_TOKENS = "this is a very good film"
TIMER = """
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include "net.text.hpp"
static net_bundle::Storage storage;
int main(int, char **arguments) {
  net_bundle::Text text(storage);
  float embedding[net_bundle::Text::embedding_size()];
  std::chrono::duration<double, std::milli> best(1e9);
  for (int round = 0; round < 300; ++round) {
    size_t dropped = 0;
    const auto start = std::chrono::steady_clock::now();
    if (text.embed(arguments[1], std::strlen(arguments[1]), embedding, dropped)) return 1;
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  std::printf("%f", best.count());
}
"""


def texts(count, most_words):
    """Seeded texts of every length from one word to `most_words`."""
    draw, words = random.Random(0), " ".join(SENTENCES * most_words).split()
    sizes = (1 + index * most_words // count for index in range(count - len(SENTENCES)))
    starts = ((draw.randrange(len(words) // 2), size) for size in sizes)
    return [*SENTENCES, *(" ".join(words[start : start + size]) for start, size in starts)]


def compiled(out, model, *flags):
    folder = out / "".join([model.rpartition("/")[2], *flags])
    if not (folder / "net.json").exists():
        start = time.perf_counter()
        command = ["glowbridge", "compile", model, "-o", folder, "--name", "net", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"{folder.name}: compiled and verified in {time.perf_counter() - start:.0f} s")
    return folder


def built(folder, main):
    ends = (".o", ".cpp", ".weights.cpp", ".text.cpp", ".tokenizer.cpp")
    program = folder.with_name(f"{folder.name}.{Path(main).stem}")
    command = ["c++", "-std=c++17", "-O2", "-I.", main, *(f"net{end}" for end in ends)]
    subprocess.run([*command, "-o", program], cwd=folder, check=True)
    return program


def printed(out, model, lines, *flags):
    """What the bundle's own program prints for each line."""
    program = built(compiled(out, model), "net.main.cpp")
    result = subprocess.run(
        [program, *flags], input="\n".join(lines), capture_output=True, check=True, encoding="utf-8"
    )
    return result.stdout.splitlines()


def embeddings(out, name):
    """Both models take the mean. The folder says how long a text may be, and if it is scaled."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)
    modules, settings = (
        json.loads(Path(transformers.utils.cached_file(name, file)).read_text())
        for file in ("modules.json", "sentence_bert_config.json")
    )
    most, errors, lengths = settings["max_seq_length"], [], []
    lines = texts(200, most * 2 // 3)
    for text, line in zip(lines, printed(out, name, lines), strict=True):
        inputs = tokenizer(text, truncation=True, max_length=most, return_tensors="pt")
        expected = model(**inputs).last_hidden_state[0].mean(0).numpy()
        if modules[-1]["type"].endswith("Normalize"):
            expected /= np.linalg.norm(expected)
        errors.append(np.abs(np.array(line.split(), np.float32) - expected).max())
        lengths.append(inputs.input_ids.shape[1])
    print(f"{name}: {min(lengths)} to {max(lengths)} tokens, 200 texts, error {max(errors):.1e}")


def short_text(out):
    (out / "timer.cpp").write_text(TIMER)
    timers = [
        built(compiled(out, MINILM, *flags), out / "timer.cpp") for flags in ((), ["--capacity=8"])
    ]
    rounds = [[float(subprocess.check_output([t, EIGHT_TOKENS])) for t in timers] for _ in range(5)]
    large, small = np.min(rounds, axis=0)
    print(f"8 tokens: {large:.2f} ms in a bundle for 256, {small:.2f} ms in one for 8")
    print(f"8 tokens: a ratio of {large / small:.2f}")


def classes(out, name, cases, *flags):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    labels, errors = model.config.id2label, []
    lines = printed(out, name, ["\t".join(case) for case in cases], *flags)
    for case, line in zip(cases, lines, strict=True):
        logits = model(**tokenizer(*case, truncation=True, return_tensors="pt")).logits[0].tolist()
        actual = dict(part.rsplit(" ", 1) for part in line.split("\t"))
        errors += [abs(float(actual[labels[i]]) - logit) for i, logit in enumerate(logits)]
    print(f"{name}: {len(cases)} cases, error {max(errors):.1e}; {cases[1]} gives {lines[1]!r}")


def pairs(out):
    passages = [*SENTENCES[3:5], *texts(48, 300)]
    classes(out, RERANKER, [(SENTENCES[3], passage) for passage in passages], "--pairs")


def entities(out):
    tokenizer = AutoTokenizer.from_pretrained(ENTITIES)
    model = transformers.AutoModelForTokenClassification.from_pretrained(ENTITIES)
    lines, same = texts(30, 90), 0
    for text, line in zip(lines, printed(out, ENTITIES, lines), strict=True):
        inputs = tokenizer(text, return_tensors="pt")
        best = model(**inputs).logits[0].argmax(-1).tolist()
        expected = [
            f"{model.config.id2label[label]} {len(text[:a].encode())} {len(text[:b].encode())}"
            for label, (a, b) in zip(best[1:-1], inputs[0].offsets[1:-1], strict=True)
        ]
        same += line.split("\t") == expected
    print(f"{ENTITIES}: the same labels and offsets on {same} of {len(lines)} texts")


def image(out, name):
    """The image has the processor's size already, so that only its normalization applies."""
    import glowbridge

    bundle = glowbridge.load(compiled(out, name))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    settings = getattr(processor, "data_config", None) or {
        "mean": processor.image_mean,
        "std": processor.image_std,
    }
    pixels = np.random.default_rng(0).integers(0, 256, bundle.manifest.inputs[0].shape, np.uint8)
    values = torch.tensor((pixels / 255 - settings["mean"]) / settings["std"]).float()
    expected = model(values.permute(0, 3, 1, 2)).logits.numpy()
    error = np.abs(bundle.run(pixels=pixels)["logits"] - expected).max()
    print(f"{name}: error {error:.1e}, {len(bundle.labels)} labels from {bundle.labels[0]!r}")


CASES = {
    "minilm": lambda out: embeddings(out, MINILM),
    "short": short_text,
    "multilingual": lambda out: embeddings(out, MULTILINGUAL),
    "reranker": pairs,
    "sentiment": lambda out: classes(out, SENTIMENT, [(text,) for text in texts(50, 100)]),
    "entities": entities,
    "resnet": lambda out: image(out, "microsoft/resnet-50"),
    "vit": lambda out: image(out, "google/vit-base-patch16-224"),
    "timm": lambda out: image(out, "timm/resnet18.a1_in1k"),
}

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(exist_ok=True)
    for case in sys.argv[2:] or CASES:
        CASES[case](folder)
