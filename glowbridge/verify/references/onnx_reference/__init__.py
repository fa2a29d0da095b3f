"""A second way to run an ONNX model, for when ONNX Runtime can't or may be wrong."""

from glowbridge.verify.references.onnx_reference.evaluator import CrossCheckEvaluator, Evaluator
from glowbridge.verify.references.onnx_reference.layers import EvaluatorError

__all__ = ["CrossCheckEvaluator", "Evaluator", "EvaluatorError"]
