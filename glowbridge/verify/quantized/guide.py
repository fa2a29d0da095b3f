"""A reference that follows our integers from point to point, and checks each on the way."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from glowbridge import runtime
from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import GlowbridgeError
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.values import name_of
from glowbridge.verify.compare import Trials, plain_allowance, relative_error, scaled_error
from glowbridge.verify.engines import name_of_engine, open_normalized
from glowbridge.verify.noise import Noise
from glowbridge.verify.probes import Rebuild, load_rebuilt
from glowbridge.verify.quantized import layers
from glowbridge.verify.quantized.end_to_end import check_end_to_end
from glowbridge.verify.quantized.holding import Held, hold_onnx, hold_original
from glowbridge.verify.quantized.points import (
    before_final_softmaxes,
    find_points,
    held,
    opened_at_points,
)
from glowbridge.verify.quantized.statement import Statement
from glowbridge.verify.ranges import output_step
from glowbridge.verify.references import Reference, open_closest
from glowbridge.verify.report import Check, Fault, Quantized, Stage
from glowbridge.verify.tally import Mismatch


class NoProbe(Exception):
    """The bundle that shows the points can't be had; the message says why."""


class Guide:
    """Our integers are the statement's. Where float layers lead to a point, only the compiled code
    knows how it rounds, so they come from a probe: a second bundle with the points as outputs.
    A probe also shows what goes into a final softmax, which hides errors where it saturates.
    """

    def __init__(
        self, loaded: LoadedModel, rebuild: Rebuild | None, probe: runtime.Bundle | None = None
    ) -> None:
        """`probe` is that of an earlier guide to the same network."""
        self.loaded = loaded
        self.points = find_points(loaded.network)
        self.statement = Statement(loaded.network, self.points.keys())
        self.opened = replace(loaded, network=opened_at_points(loaded.network))
        self.normalized = Reference(
            f"{name_of_engine(loaded.engine)} on the normalized model",
            open_normalized(self.opened.network, loaded.engine).run,
        )
        self._noise = Noise(self.opened)
        self._unstated = [name for name in self.points if name not in self.statement.stated]
        logits = before_final_softmaxes(loaded.network, self.points) if rebuild else []
        shown = [*self.points] if self._unstated else logits
        self.probe = probe or (self._load_probe(rebuild, shown) if shown else None)
        self._step_sizes = {name_of(v): output_step(v) for v in loaded.network.model.graph.outputs}
        self._is_bit_exact = not self._unstated and self.statement.stated >= self._step_sizes.keys()
        self._unheld: Reference | None = None  # a reference that could not be held to our integers
        self._layer_steps, self._output_steps, self._output_errors = 0, [0], [0.0]

    def leading(self, plain: Reference) -> Reference:
        """What to compare with in place of `plain`."""
        loaded, points, note = self.loaded, self.points.values(), plain.note
        model = None if plain.opened else hold_original(loaded, plain, points)
        model = model or hold_onnx(loaded, plain.opened or open_closest(loaded), points)
        description = model.description if model else self.normalized.description
        if description != plain.description:
            self._unheld = plain
            note = (
                f"{plain.description} doesn't show every quantized tensor, so the layers are "
                f"compared with {description}, and only the outputs with the former"
            )
        exact = frozenset(self.statement.stated & self._step_sizes.keys())
        if self._is_bit_exact:
            description = f"the integer arithmetic and {description}"
        return Reference(description, partial(self._run, plain, model), note, exact, self._trials)

    def end_to_end_check(self) -> Check | None:
        """Where the layers were not compared with the original, this ties the two together."""
        return check_end_to_end(self.loaded, self._unheld) if self._unheld else None

    def findings(self) -> Quantized:
        sizes = self._step_sizes
        return Quantized(
            bit_exact=self._is_bit_exact,
            layers=len(self.points),
            exact_layers=len(self.points) - len(self._unstated),
            layer_steps=self._layer_steps,
            end_to_end_steps=max(self._output_steps) if any(sizes.values()) else None,
            end_to_end_error=None if all(sizes.values()) else max(self._output_errors),
        )

    def integers(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """Our value of each point and stated output; and all that the probe gave."""
        probed = self.probe.run(arrays) if self.probe else {}
        found = {name: probed[name] for name in self._unstated}
        return {**found, **self.statement.run({**arrays, **found})}, probed

    def holding(self, arrays: Arrays, ours: Arrays) -> dict[str, Array]:
        """The inputs of the opened network."""
        return {**arrays, **{held(name): ours[name] for name in self.points}}

    def fault(self, tensor: str, stage: Stage, ours: Array, theirs: Array) -> Fault:
        """In the layer that makes a point or an output."""
        layer, error = self.statement.layers.get(tensor), scaled_error(ours, theirs)
        in_steps = ours.dtype.kind in "iu" and np.isfinite(error)
        return Fault(
            stage=stage,
            layer=layer.name if layer else None,
            operator=layer.op_type if layer else None,
            tensor=tensor,
            error=error if np.isfinite(error) else None,
            steps=round(layers.largest_gap(ours, theirs)) if in_steps else None,
        )

    def _load_probe(self, rebuild: Rebuild | None, names: list[str]) -> runtime.Bundle:
        if rebuild is None:
            raise NoProbe("it is not known how to build one")
        try:
            return load_rebuilt(rebuild, self.loaded.network, names)
        except GlowbridgeError as error:
            raise NoProbe(str(error)) from error

    def _require(
        self, tensor: str, ours: Array, theirs: Array, limit: layers.Limit, stage: Stage
    ) -> None:
        if how := layers.difference(ours, theirs, limit):
            fault = self.fault(tensor, stage, ours, theirs)
            raise Mismatch(f"quantized tensor {tensor!r} {how}", tensor, fault=fault)

    def _run(self, plain: Reference, model: Held | None, arrays: Arrays) -> Arrays:
        unguided = plain.run(arrays)
        ours, probed = self.integers(arrays)
        feeds = self.holding(arrays, ours)
        theirs = normalized = self.normalized.run(feeds)
        self._check_rounding(feeds, ours, probed, normalized)
        names = model.names if model else {name: name for name in self.points}
        ours = {**{name: normalized[name] for name in names.values()}, **ours}
        if model:
            theirs = model.run(arrays, {name: ours[name] for name in names.values()})
        stage = model.stage if model else "integers"
        self._check_steps(names, ours, theirs, stage)
        outputs = {name: ours.get(name, theirs[name]) for name in unguided if name in theirs}
        for name in outputs.keys() & ours.keys() - {*names.values()}:
            limit = plain_allowance(theirs[name]).limit
            self._require(name, ours[name], theirs[name], limit, stage)
        self._note_end_to_end(outputs, unguided)
        return outputs

    def _check_rounding(
        self, feeds: Arrays, ours: Arrays, probed: Arrays, normalized: Arrays
    ) -> None:
        measure = cache(partial(self._noise.of_call, self.normalized, feeds, normalized))
        tensors = {**feeds, **normalized, **{name: ours[name] for name in self.points}}
        for name, point in self.points.items():
            stated = name in self.statement.stated
            if stated and name in probed:
                self._require(name, probed[name], ours[name], 0, "back end")
            known = tensors if point.reals else normalized
            real, limit = layers.real_result(point, ours[name], known, stated, measure)
            self._require(name, ours[name], real, limit, "integers" if stated else "back end")

    def _check_steps(
        self, names: Mapping[str, str], ours: Arrays, theirs: Arrays, stage: Stage
    ) -> None:
        gaps: dict[str | None, float] = {}
        for point in self.points.values():
            name = names[point.name]
            moved = gaps.get(point.zero_point, 0)  # One that is found at run time takes all along.
            limit = layers.steps_allowed(ours[name]) + moved
            self._require(point.name, ours[name], theirs[name], limit, stage)
            gaps[point.name] = layers.largest_gap(ours[name], theirs[name])
            self._layer_steps = max(self._layer_steps, round(gaps[point.name] - moved))

    def _note_end_to_end(self, outputs: Arrays, unguided: Arrays) -> None:
        for name in outputs.keys() & self._step_sizes.keys():
            pair, size = (outputs[name], unguided[name]), self._step_sizes[name]
            if not np.isfinite(error := relative_error(*pair)):
                continue
            if size:
                self._output_steps.append(round(layers.largest_gap(*pair) / size))
            else:
                self._output_errors.append(error)

    def _trials(self, arrays: Arrays) -> Trials:
        feeds = self.holding(arrays, self.integers(arrays)[0])
        return self._noise.of_call(self.normalized, feeds, self.normalized.run(feeds))
