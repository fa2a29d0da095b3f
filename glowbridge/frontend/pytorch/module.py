"""Converts an `nn.Module` to a `Source`. The caller's module is left unchanged.

It binds the example inputs, finds the module's state, exports to ONNX, and keeps the eager module
as the reference for verification.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import CallError, ModelError
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.dynamic_quantization import (
    RECURRENT_NOTICE,
    pytorch_recurrent_kernels,
    quantized_recurrent_weights,
    with_exportable_layers,
)
from glowbridge.frontend.pytorch.eval_mode import eval_mode
from glowbridge.frontend.pytorch.export import Export, class_name, export
from glowbridge.frontend.pytorch.export_errors import diagnose_export, explain_errors
from glowbridge.frontend.pytorch.exported_program import Program, as_program
from glowbridge.frontend.pytorch.first_call import first_call
from glowbridge.frontend.pytorch.flat_call import FlatCall
from glowbridge.frontend.pytorch.forward_signature import ExampleCall, with_shapes
from glowbridge.frontend.pytorch.open_dimensions import OpenDimensions
from glowbridge.frontend.pytorch.packing import Packing, probe_packing
from glowbridge.frontend.pytorch.precision import narrow_types, widened
from glowbridge.frontend.pytorch.quantized import (
    convert_calibrated,
    is_quantized,
    refuse_dynamic_torchscript,
    refuse_observers,
    refuse_pt2e_observers,
    without_observers,
)
from glowbridge.frontend.pytorch.seeded import SeededNoise
from glowbridge.frontend.pytorch.state.analysis import find_state
from glowbridge.frontend.pytorch.state.annotation import annotate_state
from glowbridge.frontend.pytorch.state.inplace_arguments import ArgumentTracker
from glowbridge.frontend.pytorch.state.module_state import Tensors
from glowbridge.frontend.pytorch.state.snapshot import Snapshot
from glowbridge.graph.noise import CALL_SEED
from glowbridge.graph.source import Source
from glowbridge.graph.traits import Trait, operators_with
from glowbridge.options import ModelOptions

_TOKEN_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


def from_object(model: Any, examples: object, options: ModelOptions) -> Source:
    """Reads an `nn.Module`, an `ExportedProgram` or the `.module()` of one."""
    if isinstance(model, torch.nn.Module):
        refuse_pt2e_observers(model)
    return from_module(as_program(model) or model, examples, options)


def from_module(
    module: torch.nn.Module, examples: object, options: ModelOptions, *, widen: bool = True
) -> Source:
    """Exports the module in eval mode, with its state as pairs of inputs and outputs.

    `widen` allows a float32 copy in place of a module that is held in 16-bit floats.
    """
    module = _unwrapped(module)
    name = class_name(module)
    _refuse_lazy_layers(module)
    if isinstance(module, Program):
        examples = with_shapes(module.name_examples(examples), options)
    if isinstance(module, Program) and module.decomposed and not options.no_state:
        raise ModelError(
            f"run_decompositions() took the recurrent layer {module.decomposed[0]!r} apart, so "
            "its state can't be found. Save the program without that step, or pass --no-state"
        )
    module, conversion_notices = convert_calibrated(module)
    if is_quantized(module):
        with wrap_errors(f"{name} can't be copied, to turn its observers off"):
            module = without_observers(module)
    else:
        refuse_observers(module)
        refuse_dynamic_torchscript(module)
    narrow = narrow_types(module, examples) if widen else set()
    if torch.bfloat16 in narrow:
        return _from_widened(module, examples, options)
    with wrap_errors(f"{name} can't be copied, to replace its dynamically quantized layers"):
        module = with_exportable_layers(module)
    with wrap_errors(f"can't tell what {name} takes"):
        call = ExampleCall(module, examples, options)
        # A program's state keeps the names that it had in the module that was exported.
        root = module.program if isinstance(module, Program) else module
        saved = Snapshot({"": root} | call.rest)

    try:
        results = first_call(module, saved, call, options)
    except ModelError as error:
        if narrow:  # It has float16 weights, and may have been given float32 inputs.
            return _from_widened(module, examples, options)
        raise CallError(str(error)) from error.__cause__
    with wrap_errors(f"{name} fails when it is called again"):
        flat, changes = find_state(ArgumentTracker(module, saved, call), results, options)
        packing = probe_packing(module, saved, flat)
    dimensions = OpenDimensions.of(call.inputs, options)
    numbers = [name for name, x in flat.state.resets.items() if x.ndim == 0]
    diagnose = partial(diagnose_export, numbers=numbers)

    def export_with(opened: OpenDimensions) -> Export:
        with (
            explain_errors(f"PyTorch can't export {name} to ONNX", diagnose),
            eval_mode(module, saved) as net,
        ):
            custom = {*options.custom_ops, *options.kept_functions}
            return export(net, flat, opened, packs=packing.is_used, custom=custom)

    exported = dimensions.explaining(export_with)
    proto = exported.proto
    annotate_state(proto, flat, options)

    outputs = {x.name for x in proto.graph.output}
    original = _EagerRunner(module, saved, flat, outputs, options, packing, exported.unused_draws)
    if not any(node.op_type in operators_with(Trait.RANDOM) for node in proto.graph.node):
        dimensions.check_export(proto, original.run, flat.inputs, exported.doubtful)
    is_frozen = options.no_state or not options.constants.keys().isdisjoint(flat.pairs)
    arrays = {key: tensor.numpy(force=True) for key, tensor in (call.inputs | call.blocks).items()}
    rounds_state = bool(quantized_recurrent_weights(module))
    return Source(
        proto,
        name,
        "pytorch",
        examples={} if examples is None else arrays,
        run_original=original.run,
        run_calls=original.run_calls if changes and not is_frozen else None,
        run_rounded=original.run_rounded if rounds_state else None,
        notices=(
            *conversion_notices,
            *exported.notices,
            *packing.notices(),
            *[RECURRENT_NOTICE] * rounds_state,
        ),
        source_lines=exported.source_lines,
        config=token_config(module),
    )


def _from_widened(module: torch.nn.Module, examples: object, options: ModelOptions) -> Source:
    name = class_name(module)
    with wrap_errors(f"{name} can't be copied, to widen it", "Convert it with model.float()"):
        module, examples = widened(module, examples)
    source = from_module(module, examples, options, widen=False)
    notice = f"{name} is compiled and verified with its 16-bit floats widened to float32."
    return replace(source, notices=(notice, *source.notices))


@dataclass(frozen=True)
class _EagerRunner:
    """Runs the module in eager mode, on NumPy arrays that are named as in its ONNX export."""

    module: torch.nn.Module
    saved: Snapshot
    flat: FlatCall
    output_names: Collection[str]
    options: ModelOptions
    packing: Packing
    unused_draws: Collection[int]

    def run(self, inputs: Arrays) -> dict[str, Array]:
        """Makes one call, from the state in `inputs`."""
        failure = f"{class_name(self.module)} fails on its inputs"
        with wrap_errors(failure), eval_mode(self.module, self.saved) as net, self.packing.mode():
            tensors = self._tensors(inputs)
            seed = inputs.get(CALL_SEED)
            with nullcontext() if seed is None else SeededNoise(int(seed), self.unused_draws):
                outputs = self.flat.with_state(net, tensors, tracing=False)
            return self._arrays(outputs)

    def run_rounded(self, inputs: Arrays, perturbed: bool) -> dict[str, Array]:
        """Like `run`, but with the quantized recurrent layers of the user's module."""
        with pytorch_recurrent_kernels(perturbed=perturbed):
            return self.run(inputs)

    def run_calls(self, steps: Sequence[Arrays], pairs: Mapping[str, str]) -> list[Arrays]:
        """Makes consecutive calls, in which the module keeps its own state.

        `pairs` maps inputs to the outputs that feed them in the next call. If a call other than the
        first fails, the results up to there are returned.
        """
        results: list[Arrays] = []
        with eval_mode(self.module, self.saved) as net, self.packing.mode():
            for inputs in steps:
                last = results[-1] if results else {}
                passed = {name: last[output] for name, output in pairs.items() if output in last}
                try:
                    with wrap_errors(f"{class_name(self.module)} fails in call {len(results) + 1}"):
                        outputs = self.flat.forward(net, self._tensors({**inputs, **passed}))
                except ModelError:
                    if not results:
                        raise
                    break
                results.append(self._arrays(outputs))
        return results

    def _tensors(self, inputs: Arrays) -> Tensors:
        tensors = {}
        for name, example in self.flat.inputs.items():
            if name in inputs:
                content = inputs[name]
            elif name in self.options.constants:
                content = np.reshape(self.options.constants[name], example.shape)
            else:
                continue
            tensors[name] = torch.from_numpy(np.array(content, order="C")).to(example)
        return tensors

    def _arrays(self, outputs: Tensors) -> dict[str, Array]:
        return {k: x.numpy(force=True).copy() for k, x in outputs.items() if k in self.output_names}


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Removes DataParallel and torch.compile wrappers, which hide `forward`'s parameter names."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")  # by torch.compile
    return module if compiled is None else _unwrapped(compiled)


def _refuse_lazy_layers(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        if any(map(torch.nn.parameter.is_lazy, (*part.parameters(False), *part.buffers(False)))):
            raise ModelError(f"layer {path!r} is lazy and has no weights yet. Run the module once")


def token_config(module: torch.nn.Module) -> dict[str, object]:
    """Returns the special token ids and the generation config of a Hugging Face module.

    Users often wrap such a model, so submodules are searched too. The outermost value wins.
    """
    found: dict[str, object] = {}
    for part in module.modules():
        generation = vars(part).get("generation_config")
        if to_dict := getattr(generation, "to_dict", None):
            found.setdefault("generation_config", to_dict())
        for config in (generation, vars(part).get("config")):
            for key in _TOKEN_KEYS:
                value = config.get(key) if isinstance(config, dict) else getattr(config, key, None)
                if value is not None:
                    found.setdefault(key, value)
    return found
