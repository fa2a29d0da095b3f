"""Runs an ONNX model in `onnx.reference`, for when ONNX Runtime can't run it or may be wrong."""
