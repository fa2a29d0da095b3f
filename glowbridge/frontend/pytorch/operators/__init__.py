"""Our own ONNX translations of the operators that PyTorch's exporters get wrong.

Without them a result would differ from PyTorch's, or an error would be lost. `dynamo.py` and
`torchscript.py` install them in the two exporters.
"""
