"""Inputs are filled by what the model does with them, whatever they are called."""

import json

import numpy as np
import pytest
from support.graphs import noise, parse, run
from support.text_models import (
    LENGTH,
    WORDS,
    assert_loader_has_no_warnings,
    attention_classifier,
    text_bundle,
    word_ids,
)

import glowbridge

TEXTS = ["good", "not very good film", "very very long bad film not"]
KEEP = "kept = Cast<to=1>(NAME)\n hidden = Sub(one, kept)\n bias = Mul(hidden, low)"
HIDE = "bias = Where(NAME, low, zero)"
COUNTED = """size = Shape<start=1>(ids)
  count = Squeeze(size)
  places = Range(index0, count, index1)
  is_text = COMPARE(places, NAME)
  bias = Where(is_text, zero, low)"""
POSITIONS = {"embed": "rows = Gather(places, pos)\n x = Add(words, rows)", "places": noise(9, 5)}


def compiled(model, folder, **flags):
    return text_bundle(model, WORDS, folder, dim={"n": LENGTH}, **flags)


def assert_equals_model(bundle, model, others):
    """`others(n)` gives the model's other inputs for a text of n tokens and no padding."""
    for text in TEXTS:
        ids = word_ids(text)
        expected = run(model, {"ids": ids, **others(ids.size)})["y"]
        np.testing.assert_allclose(bundle.run_text(text)["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("declared", "bias", "unpadded"),
    [
        ("bool[1,n] attention_mask", HIDE, lambda n: np.zeros((1, n), bool)),
        ("int64[1,n] key_padding_mask", KEEP, lambda n: np.ones((1, n), np.int64)),
        ("float[1,n] mask", "bias = Identity(NAME)", lambda n: np.zeros((1, n), np.float32)),
        ("float[1,n] positions", "bias = Mul(NAME, low)", lambda n: np.zeros((1, n), np.float32)),
        ("int64[1] k", COUNTED.replace("COMPARE", "Less"), lambda n: np.array([n])),
        ("int64[1] length", COUNTED.replace("COMPARE", "LessOrEqual"), lambda n: np.array([n - 1])),
    ],
    ids=["true at padding", "1 at text", "additive", "1 at padding", "length", "last index"],
)
def test_a_mask_or_length_is_found_under_a_misleading_name(tmp_path, declared, bias, unpadded):
    name = declared.split()[1]
    model = attention_classifier([declared], bias.replace("NAME", name))
    bundle = compiled(model, tmp_path, verify=True)
    assert_equals_model(bundle, model, lambda n: {name: unpadded(n)})
    assert_loader_has_no_warnings(bundle)


def test_a_mask_is_found_in_a_model_of_one_length(tmp_path):
    inputs, bias = ["bool[1,n] m"], HIDE.replace("NAME", "m")
    fixed = attention_classifier(inputs, bias, length=LENGTH)
    bundle = text_bundle(fixed, WORDS, tmp_path, verify=True)
    any_length = attention_classifier(inputs, bias)
    assert_equals_model(bundle, any_length, lambda n: {"m": np.zeros((1, n), bool)})


def test_a_mask_is_found_through_dynamic_quantization(tmp_path):
    """Its range depends on every place, so the padding moves the result a little."""
    rounding = (
        "q, scale, point = DynamicQuantizeLinear(words)\n x = DequantizeLinear(q, scale, point)"
    )
    model = attention_classifier(["bool[1,n] m"], HIDE.replace("NAME", "m"), embed=rounding)
    bundle = compiled(model, tmp_path, verify=True)
    expected = run(model, {"ids": word_ids("good film"), "m": np.zeros((1, 2), bool)})["y"]
    np.testing.assert_allclose(bundle.run_text("good film")["y"], expected, atol=0.02)


@pytest.mark.parametrize("length", ["n", LENGTH])
def test_a_model_that_finds_the_padding_itself_gets_its_id(tmp_path, length):
    """Its id is 7, though another token is spelled like padding."""
    bias = "is_padding = Equal(ids, pad)\n bias = Where(is_padding, low, zero)"
    model = attention_classifier([], bias, length=length, pad=np.int64(7))
    flags = {"dim": {"n": LENGTH}} if length == "n" else {}
    bundle = text_bundle(model, WORDS, tmp_path, verify=True, **flags)
    expected = run(attention_classifier([], bias, pad=np.int64(7)), {"ids": word_ids("bad film")})
    np.testing.assert_allclose(bundle.run_text("bad film")["y"], expected["y"], atol=1e-5)


def test_padding_tokens_that_disagree_are_refused_where_that_matters(tmp_path):
    bias = "is_padding = Equal(ids, pad)\n bias = Where(is_padding, low, zero)"
    model = attention_classifier([], bias, pad=np.int64(7))
    (tmp_path / "config.json").write_text(json.dumps({"pad_token_id": 7}))
    assert compiled(model, tmp_path).manifest.text.padding.token == 7

    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": {"content": "<pad>"}}')
    with pytest.raises(glowbridge.BlockedError, match=r"(?s)config.*'long'.*'<pad>'.*--pad-token"):
        compiled(model, tmp_path)
    assert compiled(model, tmp_path, pad_token="long").manifest.text.padding.token == 7
    compiled(attention_classifier(["bool[1,n] m"], HIDE.replace("NAME", "m")), tmp_path)


def test_indices_are_positions_only_if_the_user_says_so(tmp_path):
    inputs = ["bool[1,n] m", "int64[1,n] pos"]
    model = attention_classifier(inputs, HIDE.replace("NAME", "m"), **POSITIONS)
    with pytest.raises(glowbridge.BlockedError, match="--text-input pos=positions:0"):
        compiled(model, tmp_path)
    bundle = compiled(model, tmp_path, text_input={"pos": "positions:2"}, verify=True)
    assert_equals_model(
        bundle, model, lambda n: {"m": np.zeros((1, n), bool), "pos": np.arange(2, n + 2)[None]}
    )


@pytest.mark.parametrize(
    ("role", "cause"),
    [
        ("pos=positions", "positions:FIRST"),
        ("pos=positions:4", "don't fit its 9"),
        ("pos=length", "has the shape"),
        ("pos=additive-mask", "type int64"),
        ("pos=encoder:y", "needs --encoder"),
        ("position=zeros", "no input 'position'"),
    ],
)
def test_a_wrong_role_names_its_cause(tmp_path, role, cause):
    model = attention_classifier(["int64[1,n] pos"], "bias = Identity(zero)", **POSITIONS)
    with pytest.raises(glowbridge.UsageError, match=cause):
        compiled(model, tmp_path, text_input=role)


@pytest.mark.parametrize(
    ("declared", "use"),
    [
        ("bool[1,4] attention_mask", "Identity"),  # which only passes through
        ("float[1,4] mask", "Tanh"),
        ("int64[1] length", "Neg"),  # beside a model that never looks at another token
    ],
)
def test_an_input_that_hides_no_padding_is_no_mask(tmp_path, declared, use):
    kind, name = declared.split()
    text = f"""g (int64[1,4] ids, {declared}) => (float[1,4,2] rows, {kind} other) {{
      rows = Gather(table, ids)
      other = {use}({name})
    }}"""
    with pytest.raises(glowbridge.BlockedError, match=f"--text-input {name}=ROLE"):
        text_bundle(parse(text, table=noise(3, 2)), [*"abc"], tmp_path)


def test_two_inputs_that_could_take_the_tokens_are_refused(tmp_path):
    rows = {**POSITIONS, "places": noise(len(WORDS), 5, seed=1)}
    model = attention_classifier(["int64[1,n] pos"], "bias = Identity(zero)", **rows)
    with pytest.raises(glowbridge.BlockedError, match="--text-input ids=tokens"):
        compiled(model, tmp_path)
