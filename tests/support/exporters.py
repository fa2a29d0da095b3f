"""Compiles a module through each of PyTorch's export routes, and runs the bundle on tensors."""

import pytest
import torch

import glowbridge

WAYS = ["module", "script", pytest.param("program", marks=pytest.mark.slow)]


def compiled(module, examples, way, folder, **flags):
    path = folder / "net.pt"
    if way == "script":
        torch.jit.trace(module, examples).save(path)
    elif way == "program":
        torch.export.save(torch.export.export(module, examples), path := folder / "net.pt2")
    return glowbridge.compile(module if way == "module" else path, examples, **flags)


def run(bundle, *tensors):
    names = (tensor.name for tensor in bundle.manifest.inputs)
    return [*bundle.run(dict(zip(names, (t.numpy() for t in tensors), strict=True))).values()]
