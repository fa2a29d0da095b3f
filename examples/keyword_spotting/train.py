"""Train a small keyword spotter on made-up features, so that the example needs no download.

Each of the twelve words is a fixed random pattern of 49 frames by 10 coefficients, and a clip is
that pattern plus noise. The script writes three files into the folder that it is given: the model
(`kws.onnx`), 200 clips for calibration (`clips.npz`), and one clip of "yes" (`features.bin`).
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

YES = 9  # This is the word's index in kWords, in main.cpp.

torch.manual_seed(0)
patterns = torch.randn(12, 1, 49, 10)
net = nn.Sequential(
    nn.Conv2d(1, 16, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 16, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(16 * 13 * 3, 12),
)


def clips(words: torch.Tensor) -> torch.Tensor:
    return patterns[words] + torch.randn(len(words), 1, 49, 10)


optimizer = torch.optim.Adam(net.parameters())
for _ in range(60):
    words = torch.randint(12, (32,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(clips(words)), words).backward()
    optimizer.step()

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
yes = clips(torch.tensor([YES]))
yes.numpy().tofile(folder / "features.bin")
np.savez(folder / "clips.npz", features=clips(torch.randint(12, (200,))).numpy())
torch.onnx.export(
    nn.Sequential(net, nn.Softmax(dim=1)).eval(),
    (yes,),
    folder / "kws.onnx",
    input_names=["features"],
    output_names=["scores"],
    external_data=False,
    verbose=False,
)
