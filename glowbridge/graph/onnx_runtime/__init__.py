"""Runs ONNX Runtime: on whole models as a reference, and on single nodes for constant folding."""
