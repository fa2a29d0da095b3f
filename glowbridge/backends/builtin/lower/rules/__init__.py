"""One short rule for each ONNX operator. Every module here registers its own, with `@rule`."""

import importlib
import pkgutil

from glowbridge.backends.builtin.lower.rules.layer import RULES, Layer, invalid_layer

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["RULES", "Layer", "invalid_layer"]
