"""Text models and other CPUs with `--threads`. Each compile verifies its bundle through a pool."""

import importlib
import json
import sys

import numpy as np
import pytest
from support.backend import Net
from support.bundles import WARNINGS, program, shell
from support.causal_models import save_causal_model
from support.embedded import needs_emulator
from support.folders import save_text_model
from support.text_models import assert_loader_has_no_warnings
from support.tokenizers import gpt2

import glowbridge
from glowbridge.backends.builtin.ir.calls import ROW_LOOP

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_tasks")]


def test_a_chat_model_in_python_and_in_its_own_module(tmp_path, monkeypatch):
    save_causal_model(tmp_path, gpt2(), {"eos_token_id": 0})
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    (tmp_path / "chat_template.jinja").write_text(template)
    shared = glowbridge.compile(tmp_path, name="talk", threads=2)
    messages = [{"role": "user", "content": "The café?"}]
    expected = glowbridge.load(shared.path).chat(messages, 6)
    assert shared.chat(messages, 6) == expected

    options = f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}"
    shell(program("cmake"), "-S", shared.path, "-B", tmp_path / "build", *options)
    shell(program("cmake"), "--build", tmp_path / "build", "--target", "talk_module")
    monkeypatch.syspath_prepend(tmp_path / "build")
    assert importlib.import_module("talk_module").Text(threads=2).chat(messages, 6) == expected


def test_a_classifier(tmp_path):
    save_text_model(tmp_path, "bert", "ForSequenceClassification")
    shared = glowbridge.compile(tmp_path, name="net", threads=2)
    assert shared.classify("good", "film") == glowbridge.load(shared.path).classify("good", "film")
    assert_loader_has_no_warnings(shared)


def test_layers_in_a_loop_over_rows():
    net = Net()
    x = net.node("Conv", net.input(1, 3, 48, 48), net.noise(32, 3, 3, 3), pads=[1] * 4)
    x = net.node("Conv", net.node("Relu", x), net.noise(32, 1, 3, 3), group=32, strides=[2, 2])
    net.node("Conv", x, net.noise(4, 32, 1, 1))
    calls = glowbridge.compile(net.model(), optimize="size", threads=3).manifest.plan.calls
    assert ROW_LOOP in [call.kernel for call in calls] and max(call.tasks for call in calls) == 3


@pytest.mark.parametrize("target", ["aarch64", "cortex-m4"])
def test_another_cpu_runs_the_tasks_in_turn(target):
    needs_emulator(target)
    net = Net()
    net.node("Conv", net.input(1, 8, 9, 9), net.noise(20, 8, 3, 3))
    bundle = glowbridge.compile(net.model(), target=target, threads=2)
    assert max(call.tasks for call in bundle.manifest.plan.calls) == 2
    assert np.isfinite(next(iter(bundle.run(net.feeds).values()))).all()
    with pytest.raises(glowbridge.UsageError, match="this machine's own CPU"):
        glowbridge.load(bundle.path, threads=2)
