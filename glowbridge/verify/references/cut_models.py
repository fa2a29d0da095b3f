"""Ties a model that was cut to the whole one.

PyTorch can't run a part of a module, so that part's export is the bundle's reference. Here the part
is checked to be the whole export's, and that export is compared with PyTorch.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import onnx

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError, Session, guarded
from glowbridge.graph.source import Source
from glowbridge.graph.transforms.cutting import cut
from glowbridge.options import ModelOptions
from glowbridge.verify.comparison.tolerance import (
    MAX_TOLERANCE,
    TOLERANCE,
    relative_error,
    scaled_error,
)
from glowbridge.verify.inconclusive import NO_VERIFY_HINT
from glowbridge.verify.references.integrity import require_unaltered
from glowbridge.verify.references.model_edits import with_oldest_versions
from glowbridge.verify.report import Fault, Verification

# The noise of layers that aren't compiled is unknown. So the limits are wider than usual, and a tie
# may spoil a minority of the samples.
_SAMPLES = 5
_LIMIT, _QUANTIZED_LIMIT = 10 * TOLERANCE, 0.1

_Agree = Callable[[Array, Array], bool]


def with_cut_checked(verification: Verification, loaded: LoadedModel) -> Verification:
    part, whole = loaded.source, loaded.source.uncut
    if whole is None:
        return verification
    require_unaltered(whole.proto, part.proto, "cutting")
    if whole.run_original is None:
        return verification
    is_quantized = any(node.op_type == "QuantizeLinear" for node in whole.proto.graph.node)
    agree = _agree_quantized if is_quantized else _agree
    samples, refusals = [*_samples(whole, loaded)], []
    # What was cut away may be the very part that is exported wrongly, or that can't be run.
    for results in (_at_the_ends(whole, samples, agree), _at_the_cut(whole, part, samples, agree)):
        try:
            if 2 * sum(results) > len(samples):
                return verification.with_note("the export that was cut agrees with PyTorch")
        except RunError as refusal:
            refusals.append(refusal)
    if len(refusals) > 1:
        reason = f"the export that was cut can't be compared with PyTorch: {refusals[1]}"
        return Verification.failed(f"{reason}. {NO_VERIFY_HINT}")
    reason = "the export that was cut differs from PyTorch"
    return Verification(
        status="failed", reason=f"{reason}. {NO_VERIFY_HINT}", fault=Fault(stage="export")
    )


def _agree(actual: Array, wanted: Array) -> bool:
    return (
        relative_error(actual, wanted) <= _LIMIT and scaled_error(actual, wanted) <= MAX_TOLERANCE
    )


def _agree_quantized(actual: Array, wanted: Array) -> bool:
    return relative_error(actual, wanted) <= _QUANTIZED_LIMIT


def _samples(whole: Source, loaded: LoadedModel) -> Iterator[Arrays]:
    """The examples, then others like them. Whole numbers may be indices, and only move."""
    random = np.random.default_rng(0)
    weights = {tensor.name for tensor in whole.proto.graph.initializer}
    first = {
        value.name: whole.examples[value.name]
        if value.name in whole.examples
        else _drawn(value, loaded, random)
        for value in whole.proto.graph.input
        if value.name not in weights
    }
    yield first
    for _ in range(_SAMPLES - 1):
        yield {
            name: (x + random.random(x.shape)).astype(x.dtype)
            if x.dtype.kind == "f" and (x != x.round()).any() == x.any()
            else random.permutation(x.ravel()).reshape(x.shape)
            for name, x in first.items()
        }


def _drawn(value: onnx.ValueInfoProto, loaded: LoadedModel, random: np.random.Generator) -> Array:
    tensor, given = value.type.tensor_type, loaded.options.shapes.get(value.name)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if value.name in loaded.options.constants:
        return np.asarray(loaded.options.constants[value.name], dtype)
    shape = given.dims if given else [max(dim.dim_value, 1) for dim in tensor.shape.dim]
    return np.asarray(random.uniform(0, 2, shape)).astype(dtype)


def _at_the_ends(whole: Source, samples: list[Arrays], agree: _Agree) -> Iterator[bool]:
    assert whole.run_original is not None
    session = Session(with_oldest_versions(whole.proto))
    for arrays in samples:
        expected, actual = guarded(whole.run_original, arrays), session.run(arrays)
        yield all(agree(actual[name], expected[name]) for name in expected.keys() & actual.keys())


def _at_the_cut(
    whole: Source, part: Source, samples: list[Arrays], agree: _Agree
) -> Iterator[bool]:
    """Each result of the part must be one of the tensors that PyTorch computes."""
    assert whole.run_original is not None
    ends = tuple(value.name for value in part.proto.graph.output)
    front = cut(whole, ModelOptions(output_tensors=ends))
    session = Session(with_oldest_versions(front.proto))
    for arrays in samples:
        actual = session.run(arrays).values()
        computed = _tensors_during(partial(whole.run_original, arrays), {x.size for x in actual})
        yield all(
            any(agree(x, y.reshape(x.shape)) for y in computed if y.size == x.size) for x in actual
        )


def _tensors_during(run: Callable[[], Arrays], sizes: Collection[int]) -> list[Array]:
    """The outputs of `run`, and each operator's results that have one of these sizes."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    found = []

    class Recorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
            result = operator(*args, **(kwargs or {}))
            for item in result if isinstance(result, tuple | list) else [result]:
                if isinstance(item, torch.Tensor) and item.numel() in sizes:
                    with suppress(TypeError, RuntimeError):  # NumPy lacks some of its types.
                        found.append(item.numpy(force=True).copy())
            return result

    with Recorder():  # type: ignore[no-untyped-call]
        outputs = guarded(run)
    return [*found, *outputs.values()]
