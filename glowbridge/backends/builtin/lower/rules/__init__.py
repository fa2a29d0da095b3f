"""One short rule for each ONNX operator. Every module here registers its own, with `@rule`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
