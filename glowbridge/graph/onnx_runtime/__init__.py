"""Runs ONNX models and single nodes in ONNX Runtime."""
