"""Verifies the functions of `--custom-op`, and says what each was compared with.

A bundle runs inside this process, so a function that crashes or writes astray would take the
verifier with it. Each input therefore goes first through the normalized model, whose functions run
in a process that watches them.
"""

from contextlib import suppress
from dataclasses import replace

from glowbridge.core.arrays import Arrays
from glowbridge.graph.custom_ops import MARK, Mark, is_custom
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sampler
from glowbridge.verify.references.engines import ONNX_RUNTIME, open_network
from glowbridge.verify.references.loading import Reference
from glowbridge.verify.report import Verification


def _marks(loaded: LoadedModel) -> dict[str, Mark]:
    nodes = filter(is_custom, loaded.network.model.graph)
    marks = (Mark.parse(node.attributes[MARK].as_string()) for node in nodes)
    return {mark.operator: mark for mark in marks}


def try_functions(loaded: LoadedModel) -> RunError | None:
    """Raises `CustomFunctionError` for a faulty function. Returns why none ran, if none did."""
    if not _marks(loaded):
        return None
    try:
        session = open_network(loaded.network)
    except RunError as refusal:
        return refusal
    refusals = []
    for sample in Sampler(loaded).samples(PATTERN_COUNT):
        try:
            session.run({**loaded.resets, **sample.arrays})
        except RunError as refusal:
            refusals.append(refusal)
    return refusals[0] if len(refusals) == PATTERN_COUNT else None


def with_functions_tried(reference: Reference, loaded: LoadedModel) -> Reference:
    """Makes a reference also try the functions on each input, before a bundle gets it."""
    marks = _marks(loaded).values()
    if not any(mark.has_reference or loaded.source.run_original for mark in marks):
        return reference  # It runs them itself.
    try:
        session = open_network(loaded.network)
    except RunError:
        return reference

    def run(arrays: Arrays) -> Arrays:
        expected = reference.run(arrays)
        with suppress(RunError):
            session.run({**loaded.resets, **arrays})
        return expected

    return replace(reference, run=run)


def with_functions_described(
    found: Verification,
    loaded: LoadedModel,
    not_tried: RunError | None,
    emulated: str | None = None,
) -> Verification:
    """`emulated` names the target on which the functions were tried too."""
    if not (marks := _marks(loaded)):
        return found
    if found.status == "failed":
        names = ", ".join(marks)
        reason = f"{found.reason}. The cause may be a function of --custom-op: {names}"
        return found.model_copy(update={"reason": reason})
    described = {}
    for operator, mark in marks.items():
        if loaded.source.run_original and loaded.source.kind == "pytorch":
            text = "was compared with PyTorch's own implementation"
        elif mark.has_reference:
            text = f"was compared with the operator's own definition, in {ONNX_RUNTIME}"
        else:
            text = (
                "has no reference here, so nothing shows that it computes the right values. It was "
                "compared only with itself, compiled separately for this machine"
            )
        if not_tried:
            text += f". It was not checked for stray writes, since it didn't run here: {not_tried}"
        else:
            where = f" and on an emulated {emulated}" if emulated else ""
            text += f". On this machine{where}, it wrote all of its outputs and nothing around them"
        described[operator] = text
    return found.model_copy(update={"custom_ops": described})
