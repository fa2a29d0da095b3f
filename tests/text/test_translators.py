"""An encoder's bundle and a decoder's, joined, against plain decoders over ONNX Runtime."""

import shutil

import numpy as np
import pytest
from support.bundles import program, shell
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
    joined = text_bundle(DECODER, TARGET, second, encoder=encoder.path)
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
