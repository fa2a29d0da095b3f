"""Bundles joined with `--encoder` translate as plain Python decoders over ONNX Runtime do."""

import shutil

import numpy as np
import pytest
from support.bundles import program, shell
from support.graphs import noise, parse, run
from support.text_models import WIDTH, beam_search, greedy, gru_step, session, text_bundle

import glowbridge

SOURCE = ["</s>", *"abcde"]
TARGET = ["<s>", "</s>", "un", "deux", "trois", "quatre", "cinq"]
WORDS = ["a", "bad", "cede", "dab", "ebb", "ace", "decade", "bead"]
ENCODER, DECODER = (
    gru_step(len(SOURCE), head=False, seed=1),
    gru_step(len(TARGET), head=True, seed=2),
)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    first, second = (tmp_path_factory.mktemp(name) for name in ("encoder", "decoder"))
    encoder = text_bundle(ENCODER, SOURCE, first, name="reader", end_token="</s>")
    joined = text_bundle(DECODER, TARGET, second, encoder=encoder.path, verify=True)
    shutil.rmtree(first)  # the decoder's folder stands alone
    return glowbridge.load(joined.path)


@pytest.fixture(scope="module")
def decoder_of():
    encoder, decoder = session(ENCODER), session(DECODER)

    def last_outputs(model, tokens, state):
        for token in tokens:
            state, *rest = model.run(None, {"token": np.array([[token]]), "h": state})
        return state, *rest

    def bound_to(word):
        zeros = np.zeros((1, 1, WIDTH), np.float32)
        (state,) = last_outputs(encoder, [*map(SOURCE.index, word), 0], zeros)
        return lambda tokens: last_outputs(decoder, tokens, state)[1].ravel()

    return bound_to


def spelled(tokens):
    return " ".join(TARGET[token] for token in tokens)


def test_greedy_translations(translator, decoder_of):
    expected = [spelled(greedy(decoder_of(word), [0], 10, stop=1)) for word in WORDS]
    assert len(set(expected)) > 3
    assert [translator.generate(word, 10) for word in WORDS] == expected
    assert translator.encode("bad") == [2, 1, 4, 0]


@pytest.mark.parametrize(("beams", "penalty"), [(2, 1), (4, 0), (4, 2), (3, -0.5), (20, 0.6)])
def test_beam_search(translator, decoder_of, beams, penalty):
    expected = [spelled(beam_search(decoder_of(w), [0], 6, 1, beams, penalty)) for w in WORDS]
    found = [translator.generate(w, 6, beams=beams, length_penalty=penalty) for w in WORDS]
    assert found == expected
    assert found != [translator.generate(word, 6) for word in WORDS]


def test_the_program_links_both_bundles(translator, tmp_path):
    cmake = program("cmake")
    shell(cmake, "-S", translator.path, "-B", tmp_path, "-DGLOWBRIDGE_PYTHON_MODULE=OFF")
    shell(cmake, "--build", tmp_path, "--target", "net_main")
    printed = shell("sh", "-c", "echo bad | ./net_main --beams 3 --max-tokens 6", cwd=tmp_path)
    assert printed == translator.generate("bad", 6, beams=3) + "\n"


def test_a_translator_is_no_encoder(translator, tmp_path):
    with pytest.raises(glowbridge.UsageError, match="no encoder of text"):
        text_bundle(DECODER, TARGET, tmp_path, encoder=translator.path)


def recurrent(signature, body, size, seed):
    """A GRU whose state is lifted, over the embeddings of `ids`."""
    text = f"""g {signature} {{
      words = Gather(table, ids)
      x = Transpose<perm=[1,0,2]>(words)
      {body}
    }}"""
    shapes = {"table": (size, 5), "w": (1, 15, 5), "r": (1, 15, 5), "head": (5, size)}
    weights = {name: 2 * noise(*shape, seed=seed + len(name)) for name, shape in shapes.items()}
    return parse(text, zero=np.float32(0), low=np.float32(-1e9), **weights)


@pytest.mark.slow
def test_a_state_is_not_joined_past_the_layer_that_prepares_it(tmp_path):
    """The encoder's output is the decoder's initial state, and its own state only looks like it."""
    gru = "each, h = GRU<hidden_size=5>(x, w, r)"
    encoder = recurrent("(int64[1,1] ids) => (float[1,1,5] y)", f"{gru}\n y = Neg(h)", 6, seed=1)
    signature = "(int64[1,1] ids) => (float[1,1,7] y)"
    decoder = recurrent(signature, f"{gru}\n y = MatMul(h, head)", 7, seed=2)
    reader = text_bundle(encoder, SOURCE, tmp_path / "encoder", name="reader")
    with pytest.raises(glowbridge.BlockedError, match="--text-input gru_h=encoder:"):
        text_bundle(decoder, TARGET, tmp_path, encoder=reader.path)

    flags = {"text_input": "gru_h=encoder:y", "end_token": "", "verify": True}
    joined = text_bundle(decoder, TARGET, tmp_path, encoder=reader.path, **flags)
    for word in WORDS:
        first = joined.run(ids=[[0]], gru_h=reader.run_text(word)["y"])["y"].argmax()
        assert joined.generate(word, 1) == TARGET[first]


ATTENTION = """each, h_out = GRU<hidden_size=5>(x, w, r, , , h)
  keys = Transpose<perm=[0,2,1]>(memory)
  scores = MatMul(h_out, keys)
  BIAS
  biased = Add(scores, bias)
  weights = Softmax(biased)
  context = MatMul(weights, memory)
  y = MatMul(context, head)"""


@pytest.mark.slow
def test_a_decoder_may_not_attend_to_the_encoders_padding(tmp_path):
    body = "bias = Where(m, low, zero)\n t = Transpose<perm=[0,2,1]>(words)\n s = MatMul(words, t)"
    body += "\n b = Add(s, bias)\n p = Softmax(b)\n memory = MatMul(p, words)"
    encoder = recurrent("(int64[1,n] ids, bool[1,n] m) => (float[1,n,5] memory)", body, 6, seed=1)
    reader = text_bundle(encoder, SOURCE, tmp_path / "encoder", name="reader", dim={"n": 8})

    def decoder(mask, bias):
        inputs = f"int64[1,1] ids, float[1,1,5] h, float[1,n,5] memory{mask}"
        signature = f"({inputs}) => (float[1,1,7] y, float[1,1,5] h_out)"
        return recurrent(signature, ATTENTION.replace("BIAS", bias), 7, seed=2)

    flags = {"encoder": reader.path, "dim": {"n": 8}, "end_token": ""}
    with pytest.raises(glowbridge.BlockedError, match="Give the decoder the encoder's mask"):
        text_bundle(decoder("", "bias = Identity(zero)"), TARGET, tmp_path, **flags)

    masked = decoder(", bool[1,n] encoder_m", "bias = Where(encoder_m, low, zero)")
    joined = text_bundle(masked, TARGET, tmp_path, verify=True, **flags)
    for word in WORDS:
        ids = np.array([[*map(SOURCE.index, word)]])
        feeds = {"ids": ids, "m": ids < 0, "encoder_m": ids < 0, "h": np.zeros((1, 1, 5), "f4")}
        feeds |= run(encoder, feeds) | {"ids": np.array([[0]])}
        assert joined.generate(word, 1) == TARGET[run(masked, feeds)["y"].argmax()]


def test_a_translator_needs_to_know_its_first_and_last_token(tmp_path):
    reader = text_bundle(ENCODER, SOURCE, tmp_path / "encoder", name="reader")
    with pytest.raises(glowbridge.UsageError, match="--end-token"):
        text_bundle(DECODER, ["<s>", "EOS", *TARGET[2:]], tmp_path, encoder=reader.path)
    (tmp_path / "config.json").write_text('{"decoder_start_token_id": 1, "eos_token_id": 2}')
    text = text_bundle(DECODER, TARGET, tmp_path, encoder=reader.path).manifest.text
    assert (text.first_token, text.stop_token) == (1, 2)
