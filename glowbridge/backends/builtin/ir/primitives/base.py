"""The base classes of all primitives."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.expressions import RESULT, Expr, loads, replace_views
from glowbridge.backends.builtin.ir.views import View

WRITTEN = {"written": True}


@dataclass(eq=False)
class Primitive:
    """The base class. A field with `WRITTEN` metadata is a result, and the rest are operands."""

    layers: tuple[str, ...] = field(default=(), kw_only=True)  # the model's names for its layers
    flush_denormals: bool = field(default=False, kw_only=True)  # whether denormals may count as 0

    def _members(self, written: bool) -> list[object]:
        return [getattr(self, f.name) for f in fields(self) if ("written" in f.metadata) == written]

    def writes(self) -> list[View]:
        return [member for member in self._members(written=True) if isinstance(member, View)]

    def reads(self) -> list[View]:
        members = self._members(written=False)
        loaded = [node.view for x in members if isinstance(x, Expr) for node in loads(x)]
        return [member for member in members if isinstance(member, View)] + loaded

    def sizes(self) -> list[int]:
        """Return the numbers in it that may depend on run-time lengths."""
        members = self._members(written=False)
        nodes = (node for x in members if isinstance(x, Expr) for node in e.walk(x))
        members += [node.value for node in nodes if isinstance(node, e.Literal)]
        members += [n for view in self.reads() + self.writes() for n in (*view.shape, view.offset)]
        return [member for member in members if isinstance(member, int)]

    def replace_views(self, change: Callable[[View], View]) -> None:
        for name, member in list(vars(self).items()):
            if isinstance(member, View):
                setattr(self, name, change(member))
            elif isinstance(member, Expr):
                setattr(self, name, replace_views(member, change))


@dataclass(eq=False)
class Producer(Primitive):
    """A primitive that stores `expr` to each element of `out`, and so can take a fused epilogue.

    The views in `expr` have the shape of `out`. Except in a Map, the Argument in `expr` stands for
    the primitive's own result.
    """

    out: View = field(metadata=WRITTEN)
    expr: Expr = field(default=RESULT, kw_only=True)

    def elementwise_reads(self) -> list[View]:
        """Return the operands whose element `i` is dead once element `i` of `out` is written."""
        return [node.view for node in loads(self.expr) if node.offset is None]
