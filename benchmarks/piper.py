"""Compiles a Piper voice, and compares a C++ program's speech with ONNX Runtime's.

    python benchmarks/piper.py FOLDER

It downloads en_US-ljspeech-medium, and compiles it into FOLDER unless a bundle is there already.
With the noise scales at zero, the waveforms must agree. It also saves FOLDER/speech.wav, which is
spoken with the voice's own noise. Each runtime has one thread.
"""

import json
import subprocess
import sys
import time
import wave
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FLAGS = ["--name", "piper", "--dim", "phonemes=1..128", "--dim", "frames=1..512"]
SENTENCES = [
    "jˈɛs.",  # noqa: RUF001
    "həlˈoʊ wˈɜːld.",  # noqa: RUF001
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
]
TOLERANCE = 1e-3  # The samples lie between -1 and 1.
PROGRAM = r"""
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include "piper.hpp"

static piper_bundle::Storage storage;

// Takes the three scales and then the phoneme ids. Writes the samples, and the CPU time.
int main(int argc, char **argv) {
  piper_bundle::Model model(storage);
  const int count = argc - 4;
  if (model.set_phonemes_length(count) != GLOW_SUCCESS) return 1;
  for (int i = 0; i < 3; ++i) model.scales()[i] = std::atof(argv[1 + i]);
  for (int i = 0; i < count; ++i) model.input()[i] = std::atoi(argv[4 + i]);
  model.input_lengths()[0] = count;
  model.seed()[0] = 1;
  if (model.run() != GLOW_SUCCESS) return 2;
  const std::clock_t start = std::clock();
  model.run();
  std::fprintf(stderr, "%f", double(std::clock() - start) / CLOCKS_PER_SEC);
  std::fwrite(model.output().data(), sizeof(float), model.output_length(), stdout);
}
"""


def phoneme_ids(sentence, config):
    """Piper marks both ends, and follows each symbol but the last with a pad."""
    ids = config["phoneme_id_map"]
    return [n for symbol in f"^{sentence}" for n in (*ids[symbol], *ids["_"])] + ids["$"]


def build(model, folder):
    if not (folder / "piper.json").exists():
        compiler = Path(sys.executable).with_name("glowbridge")
        subprocess.run([compiler, "compile", model, "-o", folder, *FLAGS], check=True)
    sources = ["piper.cpp", "piper.weights.cpp", "piper.o"]
    command = ["g++", "-O2", "-I.", *sources, "-x", "c++", "-", "-o", "speak"]
    subprocess.run(command, input=PROGRAM, text=True, cwd=folder, check=True)


def with_bundle(folder, ids, scales):
    arguments = [folder / "speak", *map(str, (*scales, *ids))]
    done = subprocess.run(arguments, capture_output=True, check=True)
    return np.frombuffer(done.stdout, np.float32), float(done.stderr)


def with_onnx_runtime(session, ids, scales):
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32(scales)}
    session.run(None, feeds)
    start = time.process_time()
    [samples] = session.run(None, feeds)
    return samples.ravel(), time.process_time() - start


def save(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())


def main(folder):
    repository, file = VOICE
    model = hf_hub_download(repository, file)
    config = json.loads(Path(hf_hub_download(repository, f"{file}.json")).read_bytes())
    build(f"hf://{repository}/{file}", folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, rate = onnxruntime.InferenceSession(model, options), config["audio"]["sample_rate"]
    print("ids  audio s  bundle s  ONNX Runtime s  largest difference")
    for sentence in SENTENCES:
        ids = phoneme_ids(sentence, config)
        ours, seconds = with_bundle(folder, ids, (0, 1, 0))
        theirs, their_seconds = with_onnx_runtime(session, ids, (0, 1, 0))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE, strict=True)
        times = f"{len(ours) / rate:8.2f} {seconds:9.3f} {their_seconds:15.3f}"
        print(f"{len(ids):3} {times} {np.abs(ours - theirs).max():19.1e}")
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    save(folder / "speech.wav", with_bundle(folder, ids, scales)[0], rate)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
