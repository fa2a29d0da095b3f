"""Checks text bundles of trained models against their own references.

    python benchmarks/text_models.py tokenizers | minilm | g2p FOLDER

The first two download from the Hugging Face hub. The folder is the g2p_en that
`pip install --no-deps --target . g2p-en==2.1.0` makes; its reference code is run.
"""

import ast
import json
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import glowbridge
from glowbridge.verify.text.tokenizer import first_difference, first_token_difference, tokens_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.text_models import beam_search
from support.tokenizer_calls import Compiled, first_decoding_difference

MINILM = "Xenova/all-MiniLM-L6-v2"
TOKENIZERS = (
    MINILM,
    "google-bert/bert-base-cased",
    "distilbert/distilgpt2",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-mpnet-base-v2",
    "openai/whisper-tiny",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
PROSE = " ".join(topics.values())


def tokenizers():
    for name in TOKENIZERS:
        library = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        library.no_padding()
        library.no_truncation()
        tokenizer = Compiled(library)
        differences = [
            compare(tokenizer, library, 10_000)
            for compare in (first_difference, first_token_difference, first_decoding_difference)
        ]
        result = "; ".join(filter(None, differences)) or "the same on 10,000 texts"
        same_prose = tokenizer.tokenize(PROSE) == tokens_of(library.encode(PROSE))
        print(f"{name}: {result}; on prose: {same_prose}", flush=True)


def minilm(length=32):
    model, path = (hf_hub_download(MINILM, file) for file in ("onnx/model.onnx", "tokenizer.json"))
    bundle = glowbridge.compile(
        model, tokenizer=path, dim={"sequence_length": length}, truncate="right"
    )
    library, session = Tokenizer.from_file(path), onnxruntime.InferenceSession(model)
    library.enable_padding(length=length)
    library.enable_truncation(length)
    texts = ["", "Naïve café, 東京 😀 [MASK]!", *PROSE.split(". ")[:48]]
    warnings.filterwarnings("ignore", "the text was truncated")
    errors = []
    for text in texts:
        encoding = library.encode(text)
        feed = {
            "input_ids": [encoding.ids],
            "attention_mask": [encoding.attention_mask],
            "token_type_ids": [encoding.type_ids],
        }
        (expected,) = session.run(None, feed)
        error = np.abs(bundle.run_text(text)["last_hidden_state"] - expected)[0]
        errors.append((error[: sum(encoding.attention_mask)].max(), error.max()))
    tokens, padding = np.max(errors, axis=0)
    print(f"MiniLM on {len(texts)} texts: off by up to {tokens:.1e}, or {padding:.1e} with padding")


class _Step(torch.nn.Module):
    """One token through g2p-en's encoder or decoder."""

    def __init__(self, weights, side):
        super().__init__()
        tensors = {name: torch.tensor(weights[name]) for name in weights}
        self.embedding = torch.nn.Embedding.from_pretrained(tensors[f"{side}_emb"])
        self.gru = torch.nn.GRU(self.embedding.embedding_dim, tensors["fc_w"].shape[1])
        kinds = {"weight": "w", "bias": "b"}
        self.gru.load_state_dict(
            {
                f"{kind}_{way}_l0": tensors[f"{side}_{letter}_{way}"]
                for kind, letter in kinds.items()
                for way in ("ih", "hh")
            }
        )
        self.head = torch.nn.Identity()
        if side == "dec":
            self.head = torch.nn.Linear(*reversed(tensors["fc_w"].shape))
            self.head.load_state_dict({"weight": tensors["fc_w"], "bias": tensors["fc_b"]})

    def forward(self, token):
        return self.head(self.gru(self.embedding(token))[0])


def g2p_translator(encoder, decoder, letters, phonemes, folder):
    token = (torch.zeros(1, 1, dtype=torch.int64),)
    for name, tokens in (("letters", letters), ("phonemes", phonemes)):
        (folder / f"{name}.json").write_text(json.dumps(tokens))
    first = glowbridge.compile(
        encoder, token, name="spelling", tokenizer=folder / "letters.json", end_token="</s>"
    )
    return glowbridge.compile(
        decoder, token, name="g2p", tokenizer=folder / "phonemes.json", encoder=first.path
    )


def g2p_reference(folder):
    """Load only the package's class, since importing the package would download dictionaries."""
    module = ast.parse(Path(folder, "g2p.py").read_text("utf-8"))
    module.body = [node for node in module.body if isinstance(node, ast.ClassDef)]
    names = {"np": np, "os": os, "dirname": folder, "construct_homograph_dictionary": dict}
    names["cmudict"] = SimpleNamespace(dict=dict)
    exec(compile(module, "g2p.py", "exec"), names)
    return names["G2p"]()


@torch.no_grad()
def g2p(folder):
    reference = g2p_reference(folder)
    encoder, decoder = (_Step(reference.variables, side).eval() for side in ("enc", "dec"))
    letters, phonemes = reference.graphemes, reference.phonemes
    with tempfile.TemporaryDirectory() as scratch:
        bundle = g2p_translator(encoder, decoder, letters, phonemes, Path(scratch))
    words = [*dict.fromkeys(re.findall(r"\b[a-z]{3,}\b", PROSE))][:200]
    same_greedy = same_beams = 0
    for word in words:
        _, state = encoder.gru(encoder.embedding(torch.tensor([*map(letters.index, word), 2])))

        def logits_after(tokens, state=state):
            hidden, _ = decoder.gru(decoder.embedding(torch.tensor(tokens)), state)
            return decoder.head(hidden[-1]).numpy()

        searched = [phonemes[token] for token in beam_search(logits_after, [2], 20, 3, 4, 1)]
        same_greedy += bundle.generate(word, 20).split() == reference.predict(word)
        same_beams += bundle.generate(word, 20, beams=4).split() == searched
    print(
        f"g2p-en: of {len(words)} words, {same_greedy} greedy and {same_beams} with 4 beams agree"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    checks = {check.__name__: check for check in (tokenizers, minilm, g2p)}
    if len(sys.argv) < 2 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    checks[sys.argv[1]](*sys.argv[2:])
