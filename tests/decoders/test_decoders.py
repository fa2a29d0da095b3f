"""Hugging Face causal models, against transformers itself."""

import copy
import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import glowbridge
from glowbridge import pipeline
from glowbridge.backends import glow
from glowbridge.backends.builtin import compile_network
from glowbridge.core.errors import BlockedError, InputError, ModelError, UsageError
from glowbridge.frontend import load_model
from glowbridge.frontend.huggingface import attention
from glowbridge.frontend.huggingface.folder import Folder
from glowbridge.options import BuildOptions, ModelOptions, parse_build_options
from glowbridge.pipeline.reverification import load_for_benchmark, verify_existing_bundle
from glowbridge.targets import resolve_target

CAPACITY, POSITIONS, WORDS = 21, 32, 101
COMMON = {
    "vocab_size": WORDS,
    "hidden_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 10, "intermediate_size": 48}
TEXT = np.random.default_rng(0).integers(1, WORDS, CAPACITY).tolist()


def tiny(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def step(bundle, tokens):
    earlier = {"earlier_ids": [tokens[:-1]]} if len(tokens) > 1 else {}
    return bundle.step(input_ids=[tokens[-1:]], **earlier)["logits"]


def assert_follows(bundle, model, tokens, blocks=None):
    ends = np.cumsum(blocks or [1] * len(tokens))
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits.numpy()[:, ends - 1]
    steps = [step(bundle, tokens[start:end]) for start, end in pairwise([0, *ends])]
    np.testing.assert_allclose(np.concatenate(steps, 1), expected, atol=1e-4 * abs(expected).max())


@pytest.fixture(scope="module")
def model():
    return tiny("gpt2", num_attention_heads=5)  # Heads of whole vectors are read in place.


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    library = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w1"))
    library.pre_tokenizer, library.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    library.save(str(path / "tokenizer.json"))
    return path


@pytest.fixture(scope="module")
def compiled(folder):
    return glowbridge.compile(folder, capacity=CAPACITY, name="tiny")


@pytest.fixture
def bundle(compiled):
    compiled.reset()
    return compiled


def test_steps_equal_one_long_run_and_then_the_cache_is_full(bundle, model):
    assert_follows(bundle, model, TEXT)
    for call in (bundle.run, bundle.step):
        with pytest.raises(InputError, match=f"cache is full: it holds {CAPACITY}"):
            call(input_ids=[[1]])
    bundle.reset()
    assert_follows(bundle, model, TEXT[::-1])


@pytest.mark.parametrize("blocks", [(20, 1), (1, 20), (3, 1, 9, 2, 6)])
def test_blocks_equal_one_long_run(bundle, model, blocks):
    assert_follows(bundle, model, TEXT, blocks)


def test_a_block_that_does_not_fit_writes_nothing(bundle):
    step(bundle, TEXT[:15])
    with pytest.raises(InputError, match="cache is full"):
        step(bundle, TEXT[:7])
    # With a state given, Python returns the whole cache and not only its filled part.
    after = bundle.run(input_ids=[[1]], past_length=[15])
    assert after["present_key_0"][15].any() and not after["present_key_0"][16:].any()


def test_the_cache_is_in_place(bundle):
    manifest = bundle.manifest
    tensors = {tensor.name: tensor for tensor in (*manifest.inputs, *manifest.outputs)}
    caches = [state for state in manifest.states if state.in_place]
    assert len(caches) == 4
    for state in caches:
        assert tensors[state.input].offset == tensors[state.output].offset
        assert (state.length, state.capacity) == ("past_length", CAPACITY)


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v4"])
@pytest.mark.slow
def test_a_tied_embedding_is_stored_once(bundle, model, target):
    """It counts the table's own numbers, since padding grows with a target's vectors."""
    build = BuildOptions("net", resolve_target(target), "speed")
    constants = compile_network(load_for_benchmark(bundle.path).network, build).constants
    table = model.lm_head.weight.detach().numpy()
    stored = np.isin(np.frombuffer(constants, np.float32), table).sum()
    assert table.size <= stored < 1.1 * table.size


def test_a_single_token_attends_to_the_cache_in_place(bundle):
    build = BuildOptions("net", resolve_target("x86-64"), "speed")
    plan = compile_network(load_for_benchmark(bundle.path).network, build).plan
    assert [call.kernel for call in plan.calls].count("cache_attention") == 2


def test_run_writes_only_the_entry_past_the_length(bundle):
    for token in TEXT[:3]:
        before = bundle.step(input_ids=[[token]])["present_key_1"]
    after = bundle.run(input_ids=[[7]])["present_key_1"]
    assert np.flatnonzero((after != before).any(axis=(1, 2))).tolist() == [3]


def test_a_returned_cache_can_be_kept_and_given_back(bundle):
    kept = bundle.step(input_ids=[[TEXT[0]]])
    copies = {name: array.copy() for name, array in kept.items()}
    expected = bundle.step(input_ids=[[TEXT[1]]])["logits"]
    bundle.reset()
    bundle.step(input_ids=[[TEXT[2]]])
    np.testing.assert_equal(kept, copies)
    past = {state.input: kept[state.output] for state in bundle.manifest.states}
    np.testing.assert_array_equal(bundle.step(past, input_ids=[[TEXT[1]]])["logits"], expected)


def test_runs_and_failed_steps_leave_the_sequence_as_it_was(bundle, model):
    for token in TEXT[:4]:
        bundle.step(input_ids=[[token]])
    bundle.run(input_ids=[[5]])
    bundle.run(input_ids=[[5]], past_length=[1])
    for bad in ({"input_ids": [[WORDS]]}, {"input_ids": [[5]], "past_length": [-1]}):
        with pytest.raises(InputError):
            bundle.step(bad)
    with torch.no_grad():
        expected = model(torch.tensor([TEXT[:5]])).logits[:, -1:]
    np.testing.assert_allclose(bundle.step(input_ids=[TEXT[4:5]])["logits"], expected, atol=1e-4)


def test_what_lies_past_the_length_is_never_used(bundle, model):
    shapes = {tensor.name: tensor.shape for tensor in bundle.manifest.inputs}
    caches = (state.input for state in bundle.manifest.states if state.in_place)
    stale = {name: np.full(shapes[name], np.nan, np.float32) for name in caches}
    first = bundle.step(input_ids=[TEXT[:1]], **stale)["logits"]
    assert np.isfinite(first).all()
    assert np.isfinite(bundle.step(input_ids=[TEXT[1:2]])["logits"]).all()
    bundle.reset()
    np.testing.assert_array_equal(bundle.run(input_ids=[TEXT[:1]])["logits"], first)


def test_the_folders_tokenizer_generates_what_transformers_does(bundle, model):
    room = CAPACITY - 3 + 1  # the last token is never read
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=room, do_sample=False)
    assert bundle.generate("w5 w6 w7", room).split() == [f"w{i}" for i in expected[0, 3:].tolist()]
    whole = model.generate(torch.tensor([TEXT]), max_new_tokens=1, do_sample=False)
    assert bundle.generate(" ".join(f"w{i}" for i in TEXT), 1).split() == [f"w{whole[0, -1]}"]
    for prompt, count in (("w5 w6 w7", room + 1), ("w5 " * (CAPACITY + 1), 1)):
        with pytest.raises(InputError, match="cache is full"):
            bundle.generate(prompt, count)


@pytest.mark.slow
def test_verification_compares_with_the_original_and_not_only_its_step(monkeypatch):
    """A wrong attention function gives a step that agrees with its own export."""
    attend = attention.grouped_query_attention
    monkeypatch.setattr(
        attention, "grouped_query_attention", lambda *given, **_: attend(*given, scaling=1.0)
    )
    with pytest.raises(glowbridge.VerificationError, match="one long run, against transformers"):
        glowbridge.compile(tiny("gpt2", num_hidden_layers=1), capacity=4)


def test_glow_is_refused_with_the_reason(bundle):
    with pytest.raises(BlockedError, match=r"past_key_0.*cache.*built-in back end"):
        glow.legalize(load_for_benchmark(bundle.path).network)


def test_the_capacity_is_checked(model, bundle):
    with pytest.raises(UsageError, match=f"more than the {POSITIONS} positions"):
        glowbridge.compile(model, capacity=POSITIONS + 1)
    with pytest.raises(UsageError, match="--capacity takes"):
        glowbridge.compile(model, capacity=0)
    with pytest.raises(UsageError, match="--capacity is for"):
        glowbridge.compile(bundle.path / "tiny.reference.onnx", capacity=8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "no code from"),
        ({"architectures": ["GPT2DoubleHeadsModel"]}, "whose task is not supported"),
        ({"quantization_config": {}}, "quantized"),
        ({"n_layer": 3}, r"missing from the weights: 'transformer\.h\.2"),
        ({"n_layer": 1}, r"not in the model that it describes: 'transformer\.h\.1"),
        ({"n_positions": 16}, r"wpe\.weight' \(32x40 in the weights, 16x40 in the model"),
    ],
)
def test_folders_that_are_refused(folder, tmp_path, change, message):
    changed = shutil.copytree(folder, tmp_path / "changed")
    (changed / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((folder / "config.json").read_text())
    (changed / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(ModelError, match=message):
        load_model(changed, None, ModelOptions())
    assert not (tmp_path / "ran").exists()


def with_extra_weights(model, extra, folder):
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors") | extra
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("kind", "settings", "leftovers"),
    [
        ("gpt2", {}, ["transformer.h.0.attn.bias", "transformer.h.1.attn.masked_bias"]),
        ("gpt2", {}, ["v_head.summary.weight"]),
        ("llama", GROUPED, ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
        (
            "gpt_neo",
            {"attention_types": [[["global"], 2]]},
            ["transformer.h.0.attn.attention.bias"],
        ),
    ],
)
def test_leftovers_that_no_logit_depends_on_are_passed_over(kind, settings, leftovers, tmp_path):
    model, extra = tiny(kind, **settings), {key: torch.ones(5) for key in leftovers}
    loaded, _ = Folder.read(with_extra_weights(model, extra, tmp_path)).load_model(type(model))
    tokens = torch.tensor([TEXT])
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("key", ["model.layers.0.self_attn.q_proj.bias", "lm_head.bias"])
def test_a_bias_that_the_config_leaves_out_is_refused(key, tmp_path):
    model = tiny("llama", **GROUPED)
    folder = Folder.read(with_extra_weights(model, {key: torch.ones(40)}, tmp_path))
    with pytest.raises(ModelError, match=f"don't match its config.json:\n.*{key}"):
        folder.load_model(type(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "flags"),
    [
        ("llama", GROUPED, {"pybind": True}),
        ("llama", GROUPED, {"optimize": "size"}),
        ("llama", GROUPED, {"target": "cortex-m4"}),
        ("mistral", {**GROUPED, "head_dim": 16, "sliding_window": 5}, {}),
        ("gemma2", {**GROUPED, "sliding_window": 5, "attn_implementation": "eager"}, {}),
        ("qwen3", GROUPED, {}),
        ("cohere", GROUPED, {}),
        ("phi", {"intermediate_size": 48, "partial_rotary_factor": 0.4}, {}),
        ("gpt_neox", {"intermediate_size": 48, "rotary_pct": 0.4}, {}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 40}, {}),
    ],
)
def test_other_architectures(kind, settings, flags):
    model = tiny(kind, **settings)
    before = model.config._attn_implementation
    bundle = glowbridge.compile(model, **flags)
    assert model.config._attn_implementation == before
    assert bundle.manifest.capacity == POSITIONS
    assert sum(state.in_place for state in bundle.manifest.states) == 4
    assert_follows(bundle, model, TEXT, (1, 1, 8, 1, 3, 6, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "inputs"),
    [
        ({"block": 4}, {"input_ids": (1, 1), "earlier_ids": (1, 3)}),
        ({"block": 1}, {"input_ids": (1, 1)}),
        ({"capacity": 2}, {"input_ids": (1, 1)}),
        ({"quantize": "weights"}, {"input_ids": (1, 1), "earlier_ids": (1, POSITIONS - 2)}),
        ({"quantize": "int8"}, {"input_ids": (1, 1)}),
    ],
)
def test_flags_that_change_the_block(flags, inputs, tmp_path):
    tiny("gpt2", num_hidden_layers=1, initializer_range=0.02).save_pretrained(tmp_path)
    samples = {"calibration": {"input_ids": np.reshape(TEXT * 4, (-1, 1, 1))}}
    bundle = glowbridge.compile(tmp_path, **flags, **samples if "quantize" in flags else {})
    assert {x.name: x.shape for x in bundle.manifest.inputs if "ids" in x.name} == inputs
    assert verify_existing_bundle(bundle.path, tmp_path).status == "passed"


@pytest.mark.slow
def test_narrow_weights_are_widened(model):
    narrow = copy.deepcopy(model).to(torch.bfloat16)
    bundle = glowbridge.compile(narrow)
    assert narrow.dtype == torch.bfloat16
    assert_follows(bundle, narrow.float(), TEXT)


@pytest.mark.slow
def test_instructions_are_counted_with_room_in_the_cache(tmp_path):
    options, flags = ModelOptions(capacity=4), parse_build_options(name=None, target="cortex-m4")
    made = pipeline.compile_model(tiny("gpt2"), None, tmp_path, options, flags)
    assert made.verification.emulated.instructions > WORDS * COMMON["hidden_size"]
