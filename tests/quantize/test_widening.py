"""`--quantize int8` keeps a few layers wider by itself, until the accuracy holds."""

import math

import numpy as np
import pytest
from support.graphs import noise, parse, run
from support.quantizing import decibels, perceptron, quantizing, samples_for

import glowbridge
from glowbridge.core.errors import UsageError, VerificationError
from glowbridge.graph.quantization import io_quantization
from glowbridge.quantize import Goal, LayerLoss, Search
from glowbridge.quantize.limits import REAL_SAMPLE_LIMITS


def quantized(model, **flags):
    return quantizing(model, quantize="int8", calibration=samples_for(model, 60), **flags)


def widths(accuracy):
    return {found.layer: found.bits for found in accuracy.wider}


def fresh_decibels(model, made):
    inputs = [{"x": x} for x in 0.7 * noise(10, 1, 12, seed=9)]
    return decibels(*([run(net, x)["y"] for x in inputs] for net in (made.result.proto, model)))


def test_an_accurate_model_stays_as_it_is():
    made, plain = quantized(perceptron()), quantized(perceptron(), accept_accuracy_loss=True)
    assert made.result.proto == plain.result.proto
    assert not made.accuracy_of_model().wider


def test_coarse_activations_get_16_bits_and_coarse_weights_stay_float():
    def with_offset(weights):
        weights["b2"] += 300

    def with_outlying_weights(weights):
        weights["b0"][0], weights["w1"][0] = -100, 300

    accuracy = quantized(perceptron(change=with_offset)).accuracy_of_model()
    assert (widths(accuracy), accuracy.warnings) == ({"fc2": 16}, [])
    made = quantized(model := perceptron(change=with_outlying_weights))
    accuracy = made.accuracy_of_model()
    assert [layer for layer, bits in widths(accuracy).items() if bits == 32] == ["fc1"]
    assert accuracy.plain[0].snr_db < 10 < 25 < fresh_decibels(model, made)
    assert "kept in float for accuracy: fc1\n" in accuracy.summary
    assert "in plain int8, y: top-1 agreement" in accuracy.summary


@pytest.mark.slow
def test_a_stated_accuracy_is_met_or_refused():
    model = perceptron((12, 16, 16, 16, 5))
    plain = quantized(model).accuracy_of_model().outputs[0].snr_db
    made = quantized(model, min_snr=plain + 1)
    accuracy = made.accuracy_of_model()
    assert accuracy.wider and accuracy.outputs[0].snr_db >= plain + 1
    assert not quantized(model, min_snr=plain - 10, min_agreement="50%").accuracy_of_model().wider
    made = quantized(model, min_snr="150dB")
    with pytest.raises(VerificationError, match="the limit is 150 dB"):
        made.require_accuracy(made.accuracy_of_model())


@pytest.mark.slow
def test_a_stated_agreement_counts_near_ties():
    def with_twin_classes(weights):
        weights["w2"][:, 1] = weights["w2"][:, 0] + 0.002 * noise(16)
        weights["b2"][:2] = 3

    accuracy = quantized(perceptron(change=with_twin_classes), min_agreement=90).accuracy_of_model()
    assert accuracy.plain[0].top1_agreement < 0.9 <= accuracy.outputs[0].top1_agreement


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"min_agreement": 0.99}, "a percentage above 1"),
        ({"min_agreement": "101"}, "a percentage above 1"),
        ({"min_agreement": 99}, "an output with classes"),
        ({"min_snr": math.nan}, "a number of decibels"),
        ({"int16_input": "audio"}, "'audio' is not one; the model has 'x'"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UsageError, match=message):
        quantized(perceptron((12, 1)), **flags)


class AddedNoise:
    """A model whose layers' noise adds up, and which is accurate below a total of 1."""

    def __init__(self, noise):
        self.noise, self.trials = noise, 0

    def rank(self, widths):
        self.trials += 1
        left = {name: x for name, x in self.noise.items() if name not in widths}
        return [
            LayerLoss(layer=k, operator="", snr_db=-10 * math.log10(x)) for k, x in left.items()
        ]

    def grade(self, widths, goals):
        self.trials += 1
        return int(sum(x for name, x in self.noise.items() if name not in widths) < 1)


def test_the_search_prefers_cheap_layers_and_is_bounded():
    goals, costs = [Goal(REAL_SAMPLE_LIMITS)], {"large": 100, "small": 1, "quiet": 1}
    trials = AddedNoise({"large": 0.6, "small": 0.5, "quiet": 0.1})
    assert Search(trials, goals, costs, 12).run({}, 0) == {"small": 16}
    trials = AddedNoise(dict.fromkeys(map(str, range(500)), 1.0))
    assert Search(trials, goals, {}, 12).run({}, 0) == {}
    assert trials.trials <= 12


def spotter():
    """A log-mel front end of Fourier convolutions, and a dense layer on its mean over time."""
    # Angles in float32 make the waves too inexact for an FFT, unless the quantizer corrects them.
    angles = np.float32(2 * np.pi / 256 * np.outer(range(129), range(256)))
    waves = np.exp(1j * angles)[:, None] * np.hanning(257)[:-1]
    corners = np.geomspace(2, 129, 18)
    filters = [np.interp(range(129), corners[at : at + 3], [0, 1, 0]) for at in range(16)]
    text = """net (float[1, 1, 8000] audio) => (float[1, 6] y) {
        [cosines] real = Conv<strides = [256]>(audio, cos)
        [sines] imaginary = Conv<strides = [256]>(audio, sin)
        a = Mul(real, real) b = Mul(imaginary, imaginary) power = Add(a, b)
        frames = Transpose<perm = [0, 2, 1]>(power)
        [mel] bands = MatMul(frames, filters)
        floored = Add(bands, tiny) logs = Log(floored)
        mean = ReduceMean<axes = [1], keepdims = 0>(logs)
        [dense] y = MatMul(mean, w)
    }"""
    weights = {"cos": waves.real, "sin": waves.imag, "filters": np.transpose(filters), "tiny": 1e-6}
    return parse(text, w=noise(16, 6), **{k: np.float32(x) for k, x in weights.items()})


def tones(count, seed):
    loudness, pitch = np.random.default_rng(seed).uniform(0, 1, (2, count, 1, 1, 1))
    signal = np.sin(3 * pitch * np.arange(8000)) + 0.01 * noise(count, 1, 1, 8000, seed=seed)
    return np.float32(0.4 * 0.05**loudness * signal)


def test_a_spectral_front_end_stays_in_float():
    accuracy = quantizing(spotter(), quantize="int8", calibration=tones(25, 0)).accuracy_of_model()
    assert widths(accuracy).items() >= {"cosines": 32, "sines": 32, "mel": 32}.items()
    assert accuracy.plain[0].snr_db < 15 < 25 < accuracy.outputs[0].snr_db


@pytest.mark.parametrize(("gain", "scale"), [(1, 2**-15), (7, 2**-13), (30000, 1)])
def test_16_bit_samples_keep_the_scale_of_pcm(gain, scale):
    samples = 0.5 * np.tanh(noise(25, 1, 12)) * gain
    samples = np.rint(samples) if scale == 1 else samples
    made = quantizing(perceptron(), quantize="int8", calibration=samples, int16_input="x")
    assert made.result.loaded.inputs["x"][0] == np.int16
    assert io_quantization(made.result.network.model.graph)["x"].scale == scale
    assert any("exceed -1 to 1" in x for x in made.result.network.notices) == (gain == 7)


@pytest.mark.slow
@pytest.mark.parametrize("int8_io", [False, True])
def test_a_keyword_spotter_takes_samples_and_never_copies_them(int8_io):
    model, flags = spotter(), {"int16_input": "audio", "int8_io": int8_io, "target": "cortex-m4"}
    bundle = glowbridge.compile(model, quantize="int8", calibration=tones(100, 0), **flags)
    assert bundle.manifest.memory.ram < 2 * 8000 + 6000
    clips = tones(8, 1)
    actual = [bundle.run(audio=np.int16(np.rint(x * 32768)), convert=True)["y"] for x in clips]
    assert decibels(actual, [run(model, {"audio": x})["y"] for x in clips]) > 25


@pytest.mark.slow
def test_a_stream_takes_16_bit_samples_and_converts_on_request():
    text = """net (float[1, 1, T] x) => (float[1, 4, U] y) {
        a = Conv(x, first) b = Relu(a) y = Conv(b, second)
    }"""
    model, x = parse(text, first=noise(4, 1, 3), second=noise(4, 4, 3)), np.tanh(noise(1, 1, 32))
    flags = {"shape": "x=1x1x16", "stream": "x=-1", "int16_input": "x", "int8_io": True}
    samples = np.tanh(noise(40, 1, 1, 64))
    bundle = glowbridge.compile(model, quantize="int8", calibration=samples, **flags)
    assert [tensor.dtype for tensor in bundle.manifest.inputs] == ["int16"]
    parts = [bundle.step(x=block, convert=True)["y"] for block in np.split(x, 2, axis=2)]
    actual = np.concatenate([*parts, bundle.flush(convert=True)["y"]], axis=2)
    delay = 4  # The two windows of 3 have no padding.
    assert decibels(actual[..., delay:], run(model, {"x": x})["y"]) > 25
