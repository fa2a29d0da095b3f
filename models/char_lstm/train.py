"""Trains the model, then writes its vocabulary, weights and ONNX export beside this file."""

import json
from pathlib import Path

import onnx_ir as ir
import torch
from char_lstm import VOCABULARY, CharLSTM
from corpus import held_out_text, training_text
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

FOLDER = Path(__file__).parent
STEPS = 4500
BATCH = 16
WINDOW = 72


def encode(text: str) -> Tensor:
    return torch.tensor([VOCABULARY.index(character) for character in text])


def next_token_loss(model: CharLSTM, rows: Tensor) -> Tensor:
    """Mean cross-entropy, in nats, of each token of `rows` given those before it in its row."""
    return nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def train(model: CharLSTM, text: str) -> None:
    windows = encode(text).unfold(0, WINDOW + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, STEPS, pct_start=0.05)
    for step in range(1, STEPS + 1):
        loss = next_token_loss(model, windows[torch.randint(len(windows), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step}: training loss {loss.item():.3f}", flush=True)


def export(model: CharLSTM, path: Path) -> None:
    """Writes the model for one token a call, which is how a stream uses it."""
    program = torch.onnx.export(
        model, (encode(" ")[None],), output_names=["logits"], dynamo=True, verbose=False
    )
    # The exporter records stack traces, which hold the paths of whoever ran it.
    ClearMetadataAndDocStringPass()(program.model)
    ir.save(program.model, path)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = CharLSTM()
    train(model, training_text())
    model.eval()
    with torch.no_grad():
        loss = next_token_loss(model, encode(held_out_text())[None])
    print(f"held-out loss {loss.item():.3f} nats per character")

    (FOLDER / "vocabulary.json").write_text(json.dumps(VOCABULARY) + "\n")
    torch.save(model.state_dict(), FOLDER / "char_lstm.pth")
    export(model, FOLDER / "char_lstm.onnx")


if __name__ == "__main__":
    main()
