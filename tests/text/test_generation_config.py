"""A bundle generates the same tokens as `generate` in transformers, whatever its config says."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from support.causal_models import as_words, generated_ids, numbered_words, save_causal_model
from support.text_models import language_model, next_logits, text_bundle

import glowbridge
from glowbridge.bundle.generation import AS_CONFIGURED
from glowbridge.text.generation_config import read_generation

WORDS = 14
CONFIG = {
    "eos_token_id": [3, 9],
    "pad_token_id": 0,
    "max_length": 15,
    "min_length": 5,
    "num_beams": 3,
    "repetition_penalty": 1.3,
    "suppress_tokens": [5],
    "begin_suppress_tokens": [2, 4, 6],
    "bad_words_ids": [[7, 8], [3], [10, 11, 12], [2, 2]],
    "sequence_bias": [[[4], -0.5], [[6, 1], 2.0]],
    "forced_bos_token_id": 4,
    "forced_eos_token_id": 9,
}
TEMPLATE = "{% for m in messages %}w{{ m.role | length }} {{ m.content }} {% endfor %}w0"
KEYS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "beams": "num_beams"}


def compiled(folder, config, **flags):
    model = save_causal_model(folder, numbered_words(WORDS), config)
    return model, glowbridge.compile(folder, capacity=24, **flags)


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configured")
    (folder / "template.jinja").write_text(TEMPLATE)
    return compiled(folder, CONFIG, chat_template=folder / "template.jinja")


def seeded_cases(count):
    """Prompts, each with a few settings that replace the config's."""
    draw = random.Random(0)
    choices = {
        "beams": [1, 1, 2, 4, 5],
        "max_tokens": [1, 2, 9, 16],
        "min_tokens": [0, 4],
        "length_penalty": [-1.0, 0.0, 0.6, 2.0],
        "early_stopping": [True, False, "never"],
        "repetition_penalty": [0.8, 1.0, 2.0],
        "no_repeat_ngram_size": [2, 3],
    }
    for _ in range(count):
        ids = draw.choices(range(WORDS), k=draw.randint(1, 7))
        yield ids, {key: draw.choice(each) for key, each in choices.items() if draw.random() < 0.5}


def check_against_transformers(model, bundle, count):
    texts = set()
    for ids, how in seeded_cases(count):
        settings = {KEYS.get(key, key): value for key, value in how.items()}
        if "max_tokens" not in how and model.generation_config.max_length is None:
            how["max_tokens"] = settings["max_new_tokens"] = 12
        expected = as_words(generated_ids(model, ids, **settings))
        assert bundle.generate(as_words(ids), **how).strip() == expected, (ids, how)
        texts.add(expected)
    assert len(texts) > count / 3


def test_every_rule_and_setting(configured):
    check_against_transformers(*configured, 40)
    assert any("--beams 3" in notice for notice in configured[1].manifest.notices)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [CONFIG, {"eos_token_id": [3], "pad_token_id": 0}, CONFIG | {"renormalize_logits": True}],
)
def test_many_more_cases(tmp_path, config):
    check_against_transformers(*compiled(tmp_path, config), 400)


@pytest.mark.slow
def test_a_flag_replaces_a_config_that_is_refused(tmp_path):
    config = {"eos_token_id": [3], "stop_strings": ["w2"]}
    with pytest.raises(glowbridge.ModelError, match="sets stop_strings"):
        compiled(tmp_path, config)
    (tmp_path / "plain.json").write_text("{}")
    model, bundle = compiled(tmp_path, config, generation_config=tmp_path / "plain.json")
    expected = generated_ids(model, [1, 2], max_new_tokens=9, stop_strings=None)
    assert bundle.generate("w1 w2", 9).strip() == as_words(expected)


@pytest.mark.parametrize("beams", [1, 3])
def test_banned_tokens_and_no_end_token(configured, beams):
    model, bundle = configured
    banned = generated_ids(model, [1, 2], num_beams=beams)[:2]
    expected = generated_ids(model, [1, 2], num_beams=beams, suppress_tokens=[5, *banned])
    assert bundle.generate("w1 w2", beams=beams, banned_tokens=banned).strip() == as_words(expected)
    # Without end tokens, transformers would take the bad word [3] at its word.
    others = {"eos_token_id": None, "bad_words_ids": [[7, 8], [10, 11, 12], [2, 2]]}
    endless = generated_ids(model, [1, 2], num_beams=beams, max_new_tokens=20, **others)
    assert {3, 9} & set(endless[:-1])
    assert bundle.generate("w1 w2", 20, beams=beams, ignore_end=True).strip() == as_words(endless)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_chat_follows_the_config_from_turn_to_turn(configured, beams):
    (model, bundle), messages, ids = configured, [], []
    for question in (2, 8, 11):
        ids += [len("user"), question]
        reply = generated_ids(model, [*ids, 0], max_new_tokens=4, num_beams=beams)
        messages.append({"role": "user", "content": as_words([question])})
        assert bundle.chat(messages, 4, beams=beams) == as_words(reply)
        ids += [len("assistant"), *reply]
        messages.append({"role": "assistant", "content": as_words(reply)})


def test_next_tokens_have_the_models_probabilities(configured):
    model, bundle = configured
    with torch.no_grad():
        chances, ids = (
            model(torch.tensor([[1, 2, 8]])).logits[0, -1].softmax(0).sort(descending=True)
        )
    found = bundle.next_tokens("w1 w2 w8", 99)
    assert [(token.id, token.text) for token in found] == [(i, f" w{i}") for i in ids.tolist()]
    np.testing.assert_allclose([token.probability for token in found], chances, rtol=1e-4)
    assert bundle.next_tokens("w1 w2 w8", 3, banned_tokens=[found[1].id]) == [found[0], *found[2:4]]


def test_a_full_cache_is_an_error_and_bad_ids_are_named(configured):
    _, bundle = configured
    for beams in (1, 2):
        with pytest.raises(glowbridge.InputError, match="cache is full"):
            bundle.generate("w1 w2", 40, beams=beams, ignore_end=True)
    assert bundle.decode(np.array([4, 13])) == "w4 w13"
    with pytest.raises(glowbridge.InputError, match="0 to 13, not 14"):
        bundle.decode([14])
    with pytest.raises(glowbridge.UsageError, match=r"--ban takes token ids.*not 'w1'"):
        bundle.generate("w1", banned_tokens=["w1"])


@pytest.mark.slow
def test_sampling_defaults_come_from_a_config_json_beside_the_tokenizer(tmp_path):
    sampling = {"temperature": 3.0, "top_k": 5, "min_p": 0.7}
    config = {"model_type": "rnn", "do_sample": True, **sampling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    bundle = text_bundle(language_model(8), [*"abcdefgh"], tmp_path, shape="1,1")
    scores = torch.tensor(next_logits(8)([1]))[None]
    for warper in (
        transformers.TemperatureLogitsWarper(3.0),
        transformers.TopKLogitsWarper(5),
        transformers.MinPLogitsWarper(0.7),
    ):
        scores = warper(None, scores)
    counts = Counter(bundle.generate("b", 1, seed=seed) for seed in range(600))
    expected = 600 * scores[0].softmax(0).numpy()
    assert 1 < len(counts) < 5
    assert (abs([counts[x] for x in "abcdefgh"] - expected) <= 4 * expected**0.5).all()
    assert bundle.generate("b", 1, beams=2) == counts.most_common(1)[0][0]


@pytest.mark.parametrize(
    "config",
    [
        {"stop_strings": ["\n"]},
        {"penalty_alpha": 0.6},
        {"encoder_no_repeat_ngram_size": 3},
        {"do_sample": True, "typical_p": 0.9},
        {"do_sample": True, "num_beams": 4},
        {"do_sample": True, "top_p": 1.5},
        {"num_beams": 0},
        {"bad_words_ids": [[]]},
        {"forced_eos_token_id": WORDS},
        {"repetition_penalty": "high"},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(config):
    with pytest.raises(
        glowbridge.ModelError, match=f"sets {[*config][-1]} to .*--generation-config"
    ):
        read_generation("it", config, WORDS, [3])


@pytest.mark.parametrize(
    ("config", "max_tokens"),
    [
        ({"typical_p": 0.5, "temperature": 0.5, "use_cache": False, "max_length": 20}, 64),
        ({"max_length": 50}, AS_CONFIGURED),
        ({"max_length": 50, "max_new_tokens": 7}, 7),
    ],
)
def test_default_lengths_and_settings_without_effect(config, max_tokens):
    settings = read_generation("it", config, WORDS, [3]).settings
    assert (settings.max_tokens, settings.temperature) == (max_tokens, 0)
