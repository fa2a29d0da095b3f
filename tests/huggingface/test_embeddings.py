"""sentence-transformers folders, against transformers and each module's formula in NumPy."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from support.folders import TOKENS, outputs_of, save_text_model

import glowbridge

WIDTH, MOST = 16, 12
POOLINGS = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / np.sqrt(len(states)),
    "weightedmean": lambda states, places: np.average(states, 0, places),
    "lasttoken": lambda states, _: states[-1],
}
TEXTS = ["", "good", "The FILM, playing."]
LONG = "good film " * MOST


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def add_modules(folder, *modules):
    """Lists the transformer, and then each `(class, config)`."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        name = kind if "." in kind else f"sentence_transformers.models.{kind}"
        listed.append({"path": f"{index}_{kind}", "type": name})
        if config is not None:
            write(folder / f"{index}_{kind}" / "config.json", config)
    write(folder / "modules.json", listed)


def pooled(model, text, modes, skipped=0):
    states = outputs_of(model, text, truncation=True, max_length=MOST).last_hidden_state[0].numpy()
    places = np.arange(1, len(states) + 1)
    return np.concatenate([POOLINGS[mode](states[skipped:], places[skipped:]) for mode in modes])


@pytest.mark.parametrize("flags", [{}, pytest.param({"dim": "seq=12"}, marks=pytest.mark.slow)])
def test_every_module_and_setting(tmp_path, flags):
    # The folder has another head, no pooler, and a tokenizer that keeps capitals.
    model = save_text_model(tmp_path, "bert", "ForMaskedLM").bert
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(tmp_path)
    dense = {"in_features": 6 * WIDTH, "out_features": 40}
    add_modules(
        tmp_path,
        ("Pooling", {"pooling_mode": [*POOLINGS], "include_prompt": False}),
        ("Dense", dense | {"activation_function": "torch.nn.modules.activation.Tanh"}),
        ("Normalize", None),
    )
    draw = np.random.default_rng(0)
    weight, bias = (draw.normal(0, 0.1, n).astype(np.float32) for n in ((40, 6 * WIDTH), 40))
    save_file(
        {"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors"
    )
    write(tmp_path / "sentence_bert_config.json", {"max_seq_length": MOST, "do_lower_case": True})
    settings = {"prompts": {"query": "is? "}, "default_prompt_name": "query", "truncate_dim": 30}
    write(tmp_path / "config_sentence_transformers.json", settings)
    bundle = glowbridge.compile(tmp_path, **flags)

    def expected(text):
        vector = np.tanh(weight @ pooled(model, f"is? {text}", POOLINGS, skipped=3) + bias)
        return (vector / np.linalg.norm(vector))[:30]

    for text in TEXTS:
        np.testing.assert_allclose(bundle.embed(text), expected(text), atol=1e-5)
    with pytest.warns(UserWarning, match="truncated: 16 of"):
        np.testing.assert_allclose(bundle.embed(LONG), expected(LONG), atol=1e-5)


@pytest.mark.slow
def test_an_older_folder_and_a_smaller_capacity(tmp_path):
    model = save_text_model(tmp_path, "mpnet")
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    dense = {"in_features": 2 * WIDTH, "out_features": 3, "bias": False}
    identity = {"activation_function": "torch.nn.modules.linear.Identity"}
    add_modules(tmp_path, ("Pooling", switches), ("Dense", dense | identity))
    weight = torch.linspace(-1, 1, 6 * WIDTH).reshape(3, -1)
    torch.save({"linear.weight": weight}, tmp_path / "2_Dense/pytorch_model.bin")
    bundle = glowbridge.compile(tmp_path, capacity=9)
    for text in TEXTS:
        expected = weight.numpy() @ pooled(model, text, ["cls", "mean"])
        np.testing.assert_allclose(bundle.embed(text), expected, atol=1e-4)
    # The library would read this text whole.
    with pytest.raises(glowbridge.InputError, match="more tokens"):
        bundle.embed("good " * 10)


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([("LSTM", {}), ("Pooling", {})], "the module 'LSTM'"),
        ([("mine.Pooling", {})], "'mine.Pooling"),
        ([("Dense", {})], "order Transformer, Dense"),
        ([("Pooling", None)], "config.json is missing"),
        ([("Pooling", {"pooling_mode": "median"})], "pooling mode 'median'"),
        ([("Pooling", {}), ("Dense", {"activation_function": "os.abort"})], "'os.abort'"),
        ([("Pooling", {}), ("Normalize", {"module_input_name": "token_embeddings"})], "setting"),
    ],
)
def test_modules_that_are_refused(tmp_path, modules, cause):
    save_text_model(tmp_path, "bert")
    add_modules(tmp_path, *modules)
    with pytest.raises(glowbridge.ModelError, match=cause):
        glowbridge.compile(tmp_path)
