"""Turns ONNX as exporters write it into a static, folded graph whose state is named."""

from glowbridge.normalize.passes import normalize
from glowbridge.normalize.survey import Survey, survey_blocked, survey_network

__all__ = ["Survey", "normalize", "survey_blocked", "survey_network"]
