"""The lowering rules, each of which builds the primitives for one or more ONNX operators.

Every module in this folder is imported here. So to add an operator, add a file with a function
marked `@rule("Name")`; nothing else needs an edit. `layer.py` has what a rule is given, and
`masks.py` is a short example.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
