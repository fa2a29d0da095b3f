"""The pass that gives each reader of a stream's history only the positions that it needs.

Lowering joins a ring's whole past and the block in one tensor. Here each reader gets a short one of
its own, and fusion then removes the whole one and lets the block's producer write in place.
"""

from collections import defaultdict
from dataclasses import replace

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.builder import Builder
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer, View
from glowbridge.backends.builtin.passes.history_parts import (
    History,
    LongTensor,
    MappedHistory,
    Windowed,
)
from glowbridge.options import BuildOptions


def narrow_histories(program: Program, _options: BuildOptions) -> list[p.Primitive]:
    if not any(isinstance(x, p.ReadHistory) for x in program.primitives):
        return program.primitives
    narrower = _Narrower()
    for primitive in _with_refills_merged(program.primitives):
        narrower.add(primitive)
    return _with_appends_delayed(narrower.build.primitives)


class _Narrower:
    def __init__(self) -> None:
        self.build = Builder()
        self._reads: dict[View, p.ReadHistory] = {}
        self._writers: dict[Buffer, list[p.Primitive]] = defaultdict(list)
        self._tensors: dict[Buffer, LongTensor | None] = {}

    def add(self, primitive: p.Primitive) -> None:
        for view in primitive.writes():
            self._writers[view.buffer].append(replace(primitive))
        self._narrow(primitive)
        if isinstance(primitive, p.ReadHistory):
            self._reads[primitive.ring] = primitive
        elif isinstance(primitive, p.AppendHistory):
            whole = self._reads[primitive.ring]
            self._tensors[whole.out.buffer] = History(self.build, whole, primitive.block)

    def _narrow(self, primitive: p.Primitive) -> None:
        """Append the primitive, after the copies that it then reads."""
        if isinstance(primitive, Windowed) and (tensor := self._tensor(primitive.x.buffer)):
            tensor.split_taps(primitive)
        for block in primitive.blocks if isinstance(primitive, p.ControlFlow) else ():
            with self.build.block() as narrowed:
                for inner in block.primitives:
                    self._narrow(inner)
            block.primitives = narrowed.primitives
            for known in filter(None, self._tensors.values()):
                known.copies.clear()  # Those that the block made don't exist outside it.
        written = {view.buffer for view in primitive.writes()}
        for name, member in list(vars(primitive).items()):
            if isinstance(member, e.Expr):
                setattr(primitive, name, e.replace_loads(member, self._load))
            elif isinstance(member, View) and member.buffer not in written:
                tensor = self._tensor(member.buffer)
                setattr(primitive, name, (tensor and tensor.narrowed(member)) or member)
        self.build.primitives.append(primitive)

    def _load(self, load: e.Load) -> e.Expr:
        tensor = self._tensor(load.view.buffer)
        if not tensor or (load.offset and not (load.indexed and isinstance(tensor, History))):
            return load
        if isinstance(tensor, History) and (picked := tensor.gathered(load)):
            return picked
        return replace(load, view=tensor.narrowed(load.view, load.indexed or (1, 0)) or load.view)

    def _tensor(self, buffer: Buffer) -> LongTensor | None:
        if buffer not in self._tensors:
            self._tensors[buffer] = self._mapped(buffer) if buffer.role == "activation" else None
        return self._tensors[buffer]

    def _mapped(self, buffer: Buffer) -> LongTensor | None:
        maps = [x for x in self._writers[buffer] if isinstance(x, p.Map)]
        if len(maps) < len(self._writers[buffer]):
            return None
        for writer in maps:
            for view in writer.elementwise_reads():
                if (source := self._tensors.get(view.buffer)) and source.width in view.strides:
                    axis, out = view.strides.index(source.width), writer.out
                    time = View(buffer, (out.shape[axis],), (out.strides[axis],))
                    return MappedHistory.of(maps, time, self._narrow)
        return None


def _with_refills_merged(primitives: list[p.Primitive]) -> list[p.Primitive]:
    """Move the refill of a ring into the Branch that computes its values.

    The Branch's other block then needn't write as many values in every later step.
    """
    sources: dict[Buffer, p.Branch] = {}
    kept, merged = [], set()
    for x in primitives:
        if isinstance(x, p.Branch) and x.outs[0].buffer.role == "history":
            source = next((sources[v.buffer] for v in x.reads() if v.buffer in sources), None)
            if source and source.condition == x.condition:
                source.blocks[0].primitives += x.blocks[0].primitives
                source.outs = source.outs + x.outs
                merged.add(source)
                continue
        elif isinstance(x, p.Branch):
            sources.update({view.buffer: x for view in x.outs})
        kept.append(x)
    for branch in merged:
        read = {view.buffer for x in kept if x is not branch for view in x.reads()}
        branch.outs = [view for view in branch.outs if view.buffer in read]
        for block in branch.blocks:
            block.results = [view for view in block.results if view.buffer in read]
    return kept


def _with_appends_delayed(primitives: list[p.Primitive]) -> list[p.Primitive]:
    """Move each append behind its ring's last read, and behind all that can end the run.

    So a step that returns an error has changed no ring.
    """
    fallible = (i for i, x in enumerate(primitives) if isinstance(x, p.CheckRange | p.ControlFlow))
    last_check = max(fallible, default=0)
    reading = p.ReadHistory | p.GatherHistory
    last_read = {x.ring: i for i, x in enumerate(primitives) if isinstance(x, reading)}
    places = {
        x: (max(i, last_check, last_read[x.ring]), 1) if isinstance(x, p.AppendHistory) else (i, 0)
        for i, x in enumerate(primitives)
    }
    return sorted(primitives, key=places.__getitem__)
