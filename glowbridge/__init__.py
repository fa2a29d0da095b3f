"""Compile a PyTorch or ONNX model into a verified ahead-of-time CPU bundle."""
