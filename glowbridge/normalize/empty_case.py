"""Recognizes `if x.numel() == 0: return empty`, which detectors put before their suppression.

Its branches differ in shape, so it can't stay. The other branch serves for both if its results are
empty too whenever `x` is.
"""

from collections.abc import Callable

import onnx_ir as ir

from glowbridge.graph.lengths import Extent, is_less, lowest
from glowbridge.graph.network import shape_of
from glowbridge.graph.symbolic.elements import whole_number
from glowbridge.graph.values import source_before
from glowbridge.normalize.sequences import AnyValue, AnyValues


def without_empty_case(
    node: ir.Node,
    condition: ir.Value,
    walk: Callable[[ir.Graph], AnyValues],
    limit_of: Callable[[int], int],
) -> AnyValues | None:
    """Returns the outputs of such an If. `limit_of` gives what a size is at most, at run time."""
    test = source_before(condition, ("Cast", "Not")).producer()
    count = next(filter(None, map(whole_number, filter(None, test.inputs if test else ()))), 0)
    if not isinstance(count, Extent) or lowest(count) != 0:
        return None
    has_elements, taken = is_less(0, count), whole_number(condition)
    if taken not in (has_elements, 1 - has_elements):
        return None
    names = ("then_branch", "else_branch")[:: 1 if taken == has_elements else -1]
    main, empty = (walk(node.attributes[name].as_graph()) for name in names)

    def agree(a: AnyValue | None, b: AnyValue | None) -> bool:
        if not (isinstance(a, ir.Value) and isinstance(b, ir.Value) and a.shape and b.shape):
            return False
        sizes = (0 if lowest(count - limit_of(size)) >= 0 else size for size in shape_of(a))
        return 0 in shape_of(b) and tuple(sizes) == shape_of(b)

    is_complete = len(main) == len(empty) == len(node.outputs)
    return main if is_complete and all(map(agree, main, empty)) else None
