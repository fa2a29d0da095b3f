"""Prints what meeting `--max-ram` costs two int8 image models, as a Markdown table.

    python benchmarks/ram_budget.py MODELS_DIR [--target CPU]

MODELS_DIR holds vww_int8.onnx. The first run adds MobileNetV2 0.35 at 144x144 with random weights,
for which it needs torchvision. Each model is built to run layer by layer, and then for its budget.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from embedded import measure, print_row

MOBILENET = "mobilenet_v2_035_int8"
BUDGETS = {MOBILENET: "96KiB", "vww_int8": "48KiB"}
AMPLE = "1024MiB"


def make_mobilenet(file: Path) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    model, images = torchvision.models.mobilenet_v2(width_mult=0.35), torch.randn(10, 3, 144, 144)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(images)  # This fits the batch norms, or the signal would fade to nothing.
    with tempfile.TemporaryDirectory() as folder:
        floats, samples = Path(folder, "float.onnx"), Path(folder, "samples.npz")
        torch.onnx.export(model.eval(), (images[:1],), floats, input_names=["image"], dynamo=False)
        np.savez(samples, image=images.numpy())
        flags = ["--quantize=int8", "--int8-io", "--accept-accuracy-loss", "--calibration", samples]
        command = [sys.executable, "-m", "glowbridge", "normalize", floats, "-o", file, *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--target", default="cortex-m4")
    arguments = parser.parse_args()
    if not (file := arguments.models / f"{MOBILENET}.onnx").exists():
        make_mobilenet(file)

    print_row(["model", "`--max-ram`", "RAM", "code", "instructions", "added"])
    print_row(["---"] * 2 + ["---:"] * 4)
    for name, budget in BUDGETS.items():
        model, counts = arguments.models / f"{name}.onnx", []
        for limit in (AMPLE, budget):
            code, _, ram, _, _, count = measure(model, arguments.target, "builtin", max_ram=limit)
            counts.append(count)
            figures = [f"{figure:,}" for figure in (ram, code, count)]
            print_row([f"`{name}`", limit, *figures, f"{count / counts[0] - 1:.1%}"])


if __name__ == "__main__":
    main()
