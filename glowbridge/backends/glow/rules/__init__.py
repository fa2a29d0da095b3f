"""The Glow back end's lowering rules, one for each ONNX operator.

Every module here registers its own with `@rule`. A rule rewrites a node into the few operator forms
that Glow's importer reads correctly.
"""

import importlib
import pkgutil

from glowbridge.backends.glow.rules.layer import RULES, Guard, Layer, read

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["RULES", "Guard", "Layer", "read"]
