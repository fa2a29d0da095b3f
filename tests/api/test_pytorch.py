"""Tests compiling PyTorch models through the Python API."""

import numpy as np
import pytest
from support.faults import plant, wrong_weight

import glowbridge
from glowbridge import pipeline

torch = pytest.importorskip("torch")


class Language(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(30, 8)
        self.lstm = torch.nn.LSTM(8, 16, batch_first=True)
        self.head = torch.nn.Linear(16, 30)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def test_fifty_steps_equal_one_run_of_the_module(tmp_path, caplog):
    module = Language()
    tokens = torch.randint(30, (1, 50))
    bundle = glowbridge.compile(module, tokens[:, :1], tmp_path)
    assert [state.input for state in bundle.manifest.states] == ["lstm_h", "lstm_c"]
    assert "unverified" not in caplog.text

    logits = bundle.manifest.outputs[0].name
    steps = [bundle.step(tokens=token.numpy())[logits] for token in tokens.split(1, dim=1)]
    expected = module(tokens).detach().numpy()
    np.testing.assert_allclose(np.concatenate(steps, axis=1), expected, atol=1e-5)

    again = pipeline.verify_existing_bundle(tmp_path)
    assert again.status == "passed"
    assert any("not the PyTorch module" in note for note in again.notes)


def test_the_reference_is_pytorch(monkeypatch):
    plant(monkeypatch, wrong_weight(np.random.default_rng(0)))
    with pytest.raises(glowbridge.VerificationError, match="against PyTorch"):
        glowbridge.compile(Language(), torch.zeros((1, 4), dtype=torch.int64))


class LastOnly(Language):
    def forward(self, tokens):
        return super().forward(tokens)[:, -1]


def test_an_output_of_the_last_position_is_compared_with_one_long_run(tmp_path, monkeypatch):
    verifications = []
    verify = pipeline.driver.verify_bundle

    def recording(*arguments, **keywords):
        verifications.append(verify(*arguments, **keywords))
        return verifications[-1]

    monkeypatch.setattr(pipeline.driver, "verify_bundle", recording)
    glowbridge.compile(LastOnly(), torch.zeros((1, 3), dtype=torch.int64), tmp_path)
    check = verifications[0].checks[-1]
    assert (check.name, check.reference) == ("steps against one long run", "PyTorch")
    assert [output.compared for output in check.outputs] == [1]


def test_a_wrapped_module_keeps_its_names_and_refuses_a_negative_token():
    bundle = glowbridge.compile(torch.nn.DataParallel(Language()), torch.randint(30, (1, 1)))
    with pytest.raises(glowbridge.InputError, match=r"'tokens' holds -1 .* only 0 to 29"):
        bundle.run(tokens=np.array([[-1]]))
