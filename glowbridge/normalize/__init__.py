"""Turns ONNX as exporters write it into a static, folded graph whose state is named."""

from glowbridge.normalize.auto_pad import SHAPE_AS_DECLARED
from glowbridge.normalize.export import to_onnx
from glowbridge.normalize.integers import in_integers
from glowbridge.normalize.passes import normalize
from glowbridge.normalize.repair import repaired_onnx
from glowbridge.normalize.scales import Scaling, scaling_at, scalings_of
from glowbridge.normalize.survey import Survey, survey_blocked, survey_network
from glowbridge.normalize.unroll import unroll

__all__ = [
    "SHAPE_AS_DECLARED",
    "Scaling",
    "Survey",
    "in_integers",
    "normalize",
    "repaired_onnx",
    "scaling_at",
    "scalings_of",
    "survey_blocked",
    "survey_network",
    "to_onnx",
    "unroll",
]
