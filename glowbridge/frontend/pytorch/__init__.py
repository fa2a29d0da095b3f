"""Converts PyTorch modules and files to ONNX. Every module in this package imports torch.

`files.py` makes an `nn.Module` of a file. `module.py` finds its inputs, outputs and state, and
calls `export.py`.
"""
