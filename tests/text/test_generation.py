"""Generated text equals that of plain Python decoders, which score with ONNX Runtime."""

import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from onnx import helper
from support.text_models import (
    beam_search,
    greedy,
    language_model,
    next_logits,
    text_bundle,
    with_float_tokens,
)
from support.tokenizers import bert, gpt2

import glowbridge

LETTERS = [*'abcdefgh "\\\n', "*/", "é", "東", "😀"]
PROMPT, IDS = "bad é", [1, 0, 3, 8, 13]
ONE = {"tokens": (1, 1)}


def spelled(tokens):
    return "".join(LETTERS[token] for token in tokens)


@pytest.fixture(scope="module")
def logits_after():
    return next_logits(len(LETTERS))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    return text_bundle(language_model(len(LETTERS)), LETTERS, folder, shape=ONE, verify=True)


def test_greedy_text_starts_afresh_each_time(bundle, logits_after):
    expected = spelled(greedy(logits_after, IDS, 64))
    assert len(set(expected)) > 3
    assert bundle.encode(PROMPT) == IDS
    assert bundle.generate(PROMPT) == bundle.generate(PROMPT, 64, seed=5) == expected
    assert bundle.generate(PROMPT, 0) == ""


def test_run_text_gives_the_last_steps_outputs(bundle, logits_after):
    scores = bundle.run_text(PROMPT)["scores"].ravel()
    np.testing.assert_allclose(scores, logits_after(IDS), atol=1e-4)


@pytest.mark.parametrize(("batch_first", "shape"), [(True, (1, 4)), (False, (4, 1))])
def test_a_model_of_several_tokens_a_call(tmp_path, logits_after, batch_first, shape):
    model = language_model(len(LETTERS), batch_first=batch_first)
    several = text_bundle(model, LETTERS, tmp_path, shape={"tokens": shape})
    for length in range(1, len(IDS) + 1):
        expected = greedy(logits_after, IDS[:length], 20)
        assert several.generate(PROMPT[:length], 20) == spelled(expected)
    expected = beam_search(logits_after, IDS, 9, None, 3, 1)
    assert several.generate(PROMPT, 9, beams=3) == spelled(expected)


@pytest.mark.parametrize("one_hot", [False, True])
def test_float_tokens(tmp_path, logits_after, one_hot):
    model = with_float_tokens(language_model(len(LETTERS)), len(LETTERS), one_hot=one_hot)
    found = text_bundle(model, LETTERS, tmp_path).generate(PROMPT)
    assert found == spelled(greedy(logits_after, IDS, 64))
    with pytest.raises(glowbridge.BlockedError, match="vocabulary of 15"):
        text_bundle(model, LETTERS[1:], tmp_path)


@pytest.mark.parametrize(("last_only", "shape"), [(True, (1, 4)), (False, (4, 1))])
def test_a_batch_or_a_single_score_is_refused_with_the_flag(tmp_path, last_only, shape):
    model = language_model(len(LETTERS), last_only=last_only)
    with pytest.raises(glowbridge.BlockedError, match="--shape tokens=1x1"):
        text_bundle(model, LETTERS, tmp_path, shape={"tokens": shape})


@pytest.mark.parametrize("rows", [len(LETTERS) - 1, len(LETTERS) + 1])
def test_a_vocabulary_that_does_not_fit_is_refused(tmp_path, rows):
    with pytest.raises(glowbridge.BlockedError, match=f"16 tokens.*{rows} rows"):
        text_bundle(language_model(rows), LETTERS, tmp_path, shape=ONE)
    assert not (tmp_path / "bundle").exists()


def chances(logits, temperature=1.0, top_k=None, top_p=1.0):
    kept = np.argsort(-logits)[:top_k]
    weights = np.exp(logits[kept].astype(np.float64) / temperature)
    weights = weights[np.cumsum(weights) - weights < top_p * weights.sum()]
    return {LETTERS[token]: w / weights.sum() for token, w in zip(kept, weights, strict=False)}


def check_sampling(bundle, logits, draws=1500, **how):
    counts = Counter(bundle.generate(PROMPT, 1, seed=seed, **how) for seed in range(draws))
    expected = chances(logits, **how)
    assert len(expected) > 1
    assert counts.keys() <= expected.keys()
    for token, chance in expected.items():
        assert abs(counts[token] - draws * chance) < 4 * np.sqrt(draws * chance) + 1


@pytest.mark.parametrize(
    "how",
    [
        {"temperature": 2.5},
        {"top_k": 3},
        {"top_p": 0.97},
        {"temperature": 4.0, "top_k": 9, "top_p": 0.7},
    ],
)
def test_samples_follow_the_models_distribution(bundle, logits_after, how):
    check_sampling(bundle, logits_after(IDS), **how)


def test_a_seed_decides_the_text(bundle):
    first, again, other = (bundle.generate(PROMPT, temperature=2, seed=s) for s in (1, 1, 2))
    assert first == again != other
    assert bundle.generate(PROMPT, top_k=1) == bundle.generate(PROMPT)


def test_probabilities_and_a_stop_token(tmp_path, logits_after):
    stop = greedy(logits_after, IDS, 64)[-1]
    model = language_model(len(LETTERS), softmax=True)
    stopping = text_bundle(model, LETTERS, tmp_path, shape=ONE, end_token=LETTERS[stop])
    assert stopping.generate(PROMPT) == spelled(greedy(logits_after, IDS, 64, stop))
    expected = beam_search(logits_after, IDS, 12, stop, 4, 1)
    assert stopping.generate(PROMPT, 12, beams=4) == spelled(expected)


def test_generation_stops_at_any_end_token_of_the_configuration(tmp_path, logits_after):
    first, second, *_ = dict.fromkeys(greedy(logits_after, IDS, 64)[1:])
    config = {"eos_token_id": [second, first]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    model = language_model(len(LETTERS))
    stopping = text_bundle(model, LETTERS, tmp_path, shape=ONE, verify=True)
    assert stopping.generate(PROMPT) == spelled(greedy(logits_after, IDS, 64, first))
    assert not {LETTERS[first], LETTERS[second]} & set(stopping.generate(PROMPT, beams=3))


def test_two_likely_end_tokens_need_the_flag(tmp_path):
    model, tokens = language_model(4), ["</s>", "<eos>", "a", "b"]
    with pytest.raises(glowbridge.UsageError, match=r"both '</s>' and '<eos>'.*--end-token"):
        text_bundle(model, tokens, tmp_path, shape=ONE)
    assert (
        text_bundle(model, tokens, tmp_path, shape=ONE, end_token="").manifest.text.stop_token
        is None
    )


def test_probabilities_are_recognized_without_a_softmax_layer(tmp_path, logits_after):
    model = language_model(len(LETTERS))
    model.graph.node[-1].CopyFrom(helper.make_node("LogSoftmax", ["raw"], ["logarithms"]))
    model.graph.node.append(helper.make_node("Exp", ["logarithms"], ["scores"]))
    check_sampling(text_bundle(model, LETTERS, tmp_path, shape=ONE), logits_after(IDS), top_k=3)


@pytest.mark.parametrize("kind", [gpt2, bert])
def test_text_is_what_the_library_decodes(tmp_path, kind):
    """Random bytes split characters and break them, which must come out as the library has it."""
    library, size = kind(), kind().get_vocab_size()
    bundle = text_bundle(language_model(size), library, tmp_path, shape=ONE)
    logits_after, stop = next_logits(size), library.token_to_id("<|endoftext|>")
    for prompt in ("The café", "we'll come", "東京"):
        ids = library.encode(prompt).ids
        whole = library.decode(ids + greedy(logits_after, ids, 60, stop))
        assert library.decode(ids) + bundle.generate(prompt, 60) == whole
    assert kind is bert or "\N{REPLACEMENT CHARACTER}" in whole


@pytest.mark.parametrize(
    ("prompt", "cause"), [("", "empty"), ("a z", "'z'"), (b"a\xff", "UTF-8"), (3, "not int")]
)
def test_a_bad_prompt_is_an_input_error(bundle, prompt, cause):
    with pytest.raises(glowbridge.InputError, match=cause):
        bundle.generate(prompt)


@pytest.mark.parametrize(
    "how",
    [
        {"max_tokens": -1},
        {"top_k": 1.5},
        {"top_p": 0},
        {"temperature": float("nan")},
        {"beams": 2, "top_k": 3},
    ],
)
def test_bad_decoding_is_a_usage_error(bundle, how):
    with pytest.raises(glowbridge.UsageError):
        bundle.generate(PROMPT, **how)


def test_the_command_prints_only_the_new_text_and_skips_a_byte_order_mark(bundle):
    prompt = f"\ufeff{PROMPT}"
    command = [sys.executable, "-m", "glowbridge", "generate", bundle.path, "--prompt", prompt]
    done = subprocess.run([*command, "--max-tokens", "30"], capture_output=True, check=True)
    assert done.stdout.decode() == bundle.generate(PROMPT, 30) == bundle.generate(prompt, 30)


@pytest.mark.glow
@pytest.mark.skipif("GLOW_MODEL_COMPILER" not in os.environ, reason="needs Glow")
def test_glow_generates_the_same_text(tmp_path, logits_after):
    model = language_model(len(LETTERS))
    bundle = text_bundle(model, LETTERS, tmp_path, shape=ONE, backend="glow")
    assert bundle.generate(PROMPT) == spelled(greedy(logits_after, IDS, 64))
