"""A second way to run an ONNX model, for when ONNX Runtime can't or may be wrong."""

from glowbridge.verify.judge.evaluator import Evaluator, SecondOpinion
from glowbridge.verify.judge.layers import Undecided

__all__ = ["Evaluator", "SecondOpinion", "Undecided"]
