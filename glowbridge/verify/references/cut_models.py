"""Checks a model that was cut to a subgraph (`--output-tensor` and the like) against the whole.

PyTorch can't run part of a module, so the reference for such a bundle is the cut ONNX export. That
leaves two links to check here: that cutting changed no layer, and that the whole export agrees with
PyTorch.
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
from glowbridge.verify.comparison import tolerance
from glowbridge.verify.references.integrity import require_unaltered
from glowbridge.verify.references.model_edits import with_oldest_versions
from glowbridge.verify.report import NO_VERIFY_HINT, Fault, Verification

# The rounding noise of layers that aren't compiled is unknown. So the limits are wider than usual,
# and a minority of the samples may differ, since rounding can flip an ArgMax or a comparison whose
# operands are nearly equal.
_SAMPLES = 5
_LIMIT, _QUANTIZED_LIMIT = 10 * tolerance.TOLERANCE, 0.1

_Agree = Callable[[Array, Array], bool]


def with_cut_checked(verification: Verification, loaded: LoadedModel) -> Verification:
    """Add this check to `verification` if the model was cut."""
    part, whole = loaded.source, loaded.source.uncut
    if whole is None:
        return verification
    require_unaltered(whole.proto, part.proto, "cutting")
    if whole.run_original is None:
        return verification
    is_quantized = any(node.op_type == "QuantizeLinear" for node in whole.proto.graph.node)
    agree = partial(_agree, is_quantized=is_quantized)
    samples, refusals = [*_samples(whole, loaded)], []
    # Either comparison is enough, since the part that was cut away may be the very one that is
    # exported wrongly or can't be run.
    for results in (_at_outputs(whole, samples, agree), _at_cut(whole, part, samples, agree)):
        try:
            if 2 * sum(results) > len(samples):
                return verification.with_note("the export that was cut agrees with PyTorch")
        except RunError as refusal:
            refusals.append(refusal)
    if len(refusals) > 1:
        reason = f"the export that was cut can't be compared with PyTorch: {refusals[1]}"
        return Verification.failed(f"{reason}. {NO_VERIFY_HINT}")
    reason = f"the export that was cut differs from PyTorch. {NO_VERIFY_HINT}"
    return Verification(status="failed", reason=reason, fault=Fault(stage="export"))


def _agree(actual: Array, wanted: Array, is_quantized: bool) -> bool:
    error = tolerance.relative_error(actual, wanted)
    if is_quantized:
        return error <= _QUANTIZED_LIMIT
    return error <= _LIMIT and tolerance.scaled_error(actual, wanted) <= tolerance.MAX_TOLERANCE


def _samples(whole: Source, loaded: LoadedModel) -> Iterator[Arrays]:
    """Yield the example inputs, then variations of them."""
    random = np.random.default_rng(0)
    weights = {tensor.name for tensor in whole.proto.graph.initializer}
    first = {
        value.name: whole.examples[value.name]
        if value.name in whole.examples
        else _random_input(value, loaded, random)
        for value in whole.proto.graph.input
        if value.name not in weights
    }
    yield first
    for _ in range(_SAMPLES - 1):
        yield {
            name: (x + random.random(x.shape)).astype(x.dtype)
            if _is_continuous(x)
            else random.permutation(x.ravel()).reshape(x.shape)
            for name, x in first.items()
        }


def _is_continuous(x: Array) -> bool:
    """Whether `x` can take noise. Whole numbers may be indices, unless they are all zeros."""
    return x.dtype.kind == "f" and bool((x != x.round()).any() or not x.any())


def _random_input(
    value: onnx.ValueInfoProto, loaded: LoadedModel, random: np.random.Generator
) -> Array:
    tensor, given = value.type.tensor_type, loaded.options.shapes.get(value.name)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if value.name in loaded.options.constants:
        return np.asarray(loaded.options.constants[value.name], dtype)
    shape = given.dims if given else [max(dim.dim_value, 1) for dim in tensor.shape.dim]
    return np.asarray(random.uniform(0, 2, shape)).astype(dtype)


def _at_outputs(whole: Source, samples: list[Arrays], agree: _Agree) -> Iterator[bool]:
    """For each sample, yield whether the whole export's outputs agree with PyTorch's."""
    assert whole.run_original is not None
    session = Session(with_oldest_versions(whole.proto))
    for arrays in samples:
        expected, actual = guarded(whole.run_original, arrays), session.run(arrays)
        yield all(agree(actual[name], expected[name]) for name in expected.keys() & actual.keys())


def _at_cut(whole: Source, part: Source, samples: list[Arrays], agree: _Agree) -> Iterator[bool]:
    """For each sample, yield whether each output of the part is a tensor that PyTorch computes."""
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
    """The outputs of `run`, and every PyTorch operator's result whose size is in `sizes`."""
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
