"""A text runs at its true length. It is padded or cut only where that is harmless, or asked for."""

import os

import numpy as np
import pytest
from support.graphs import run
from support.text_models import (
    LENGTH,
    WORDS,
    assert_loader_has_no_warnings,
    recurrent_classifier,
    text_bundle,
    word_ids,
    word_tokenizer,
)

import glowbridge

LAST = recurrent_classifier("y = Tanh(h)", "1,1,5")
TAGGER = recurrent_classifier("y = Tanh(each)", "n,1,1,5")
MEAN = recurrent_classifier("y = ReduceMean<axes=[0], keepdims=0>(each)", "1,1,5")
BOTH_WAYS = recurrent_classifier("y = Tanh(h)", "2,1,5", "bidirectional")
# Its label is nearly always the same, with padding or without.
LABEL = recurrent_classifier(
    """mean = ReduceMean<axes=[0], keepdims=0>(each)
    first = ReduceMax<axes=[2], keepdims=0>(mean)
    limit = Constant<value_float=-0.5>()
    above = Greater(first, limit)
    counted = Cast<to=1>(above)
    y = Identity(counted)""",
    "1,1",
)
SHORT, LONG = "good film", "not very good not very bad very long film"


def compiled(model, folder, vocabulary=WORDS, **flags):
    return text_bundle(model, vocabulary, folder, dim={"n": LENGTH}, **flags)


def assert_reads_as(bundle, model, text, read):
    expected = run(model, {"ids": word_ids(read)})["y"]
    np.testing.assert_allclose(bundle.run_text(text)["y"][: len(expected)], expected, atol=1e-5)


@pytest.mark.parametrize("target", ["host", "cortex-m4"])
def test_a_recurrent_classifier_reads_each_token_and_no_more(tmp_path, target):
    bundle = compiled(LAST, tmp_path, target=target, verify=True)
    words = LONG.split() * 2
    for count in range(1, len(words)) if target == "host" else (2, 13):
        text = " ".join(words[:count])
        assert_reads_as(bundle, LAST, text, text)
    assert_loader_has_no_warnings(bundle)


def test_outputs_for_each_token_limit_the_length(tmp_path):
    bundle = compiled(TAGGER, tmp_path, verify=True)
    assert_reads_as(bundle, TAGGER, SHORT, SHORT)
    with pytest.raises(glowbridge.InputError, match="--truncate"):
        bundle.run_text(LONG)
    assert_loader_has_no_warnings(bundle)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (MEAN, {}),
        (LABEL, {}),
        (BOTH_WAYS, {}),
        (LAST, {"unroll": True}),
        pytest.param(
            LAST,
            {"backend": "glow"},
            marks=[
                pytest.mark.glow,
                pytest.mark.skipif("GLOW_MODEL_COMPILER" not in os.environ, reason="needs Glow"),
            ],
        ),
    ],
    ids=["mean", "label", "bidirectional", "unrolled", "glow"],
)
def test_padding_that_changes_the_result_is_refused(tmp_path, model, flags):
    with pytest.raises(glowbridge.BlockedError, match="--pad right"):
        compiled(model, tmp_path, **flags)
    assert not (tmp_path / "bundle").exists()


def test_padding_that_comes_too_late_to_matter_needs_no_flag(tmp_path):
    assert_reads_as(compiled(TAGGER, tmp_path, unroll=True, verify=True), TAGGER, SHORT, SHORT)


def test_labels_are_padded_where_the_scores_behind_them_allow_it(tmp_path):
    ending = "best = ArgMax<axis=3, keepdims=0>(each)\n y = Cast<to=1>(best)"
    model = recurrent_classifier(ending, "n,1,1")
    assert_reads_as(compiled(model, tmp_path, unroll=True, verify=True), model, SHORT, SHORT)


def test_the_user_may_ask_to_pad_and_to_cut(tmp_path):
    bundle = compiled(LAST, tmp_path, pad="left", pad_token="not", truncate="left", verify=True)
    assert_reads_as(bundle, LAST, SHORT, f"not not not not {SHORT}")
    with pytest.warns(UserWarning, match="truncated: 3 of"):
        assert_reads_as(bundle, LAST, LONG, "not very bad very long film")


def test_the_tokenizer_may_ask_to_pad_and_to_cut(tmp_path):
    library = word_tokenizer()
    library.enable_padding(length=LENGTH, pad_id=1, pad_token="<unk>")
    library.enable_truncation(LENGTH)
    bundle = compiled(MEAN, tmp_path, library, verify=True)
    assert_reads_as(bundle, MEAN, SHORT, " ".join(library.encode(SHORT).tokens))
    with pytest.warns(UserWarning, match="truncated: 3 of"):
        assert_reads_as(bundle, MEAN, LONG, " ".join(library.encode(LONG).tokens))


@pytest.mark.parametrize("length", [None, LENGTH + 1])
def test_padding_to_another_length_is_no_request_for_this_one(tmp_path, length):
    library = word_tokenizer()
    library.enable_padding(length=length)
    with pytest.raises(glowbridge.BlockedError, match="--pad right"):
        compiled(MEAN, tmp_path, library)


def test_without_padding_only_the_exact_length_runs(tmp_path):
    library = word_tokenizer()
    library.enable_truncation(100)  # which keeps all of LONG
    bundle = compiled(MEAN, tmp_path, library, pad="none", verify=True)
    assert_reads_as(bundle, MEAN, "good film " * 3, "good film " * 3)
    for text, cause in ((SHORT, "fewer tokens"), (LONG, "more tokens")):
        with pytest.raises(glowbridge.InputError, match=cause):
            bundle.run_text(text)
    assert_loader_has_no_warnings(bundle)


def test_padding_needs_a_token(tmp_path):
    with pytest.raises(glowbridge.UsageError, match="--pad-token"):
        compiled(MEAN, tmp_path, ["nothing", *WORDS[1:]], pad="right")


@pytest.mark.parametrize("flag", ["pad", "truncate", "split"])
def test_a_wrong_choice_names_its_flag(tmp_path, flag):
    with pytest.raises(glowbridge.UsageError, match=f"--{flag} takes"):
        compiled(MEAN, tmp_path, **{flag: "middle"})
