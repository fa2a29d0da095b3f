"""The jobs that only look: `inspect` and `verify`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx

from glowbridge.bundle.folder import folder_of, read_file, read_manifest, snapshot
from glowbridge.errors import UsageError
from glowbridge.frontend import has_signatures, is_model_folder
from glowbridge.inspection import Inspection, all_blockers, describe
from glowbridge.network import Array
from glowbridge.normalize import survey_network
from glowbridge.options import ModelOptions
from glowbridge.origin import Origin, quantized_file, reference_file
from glowbridge.pipeline.building import flags_like, making_of
from glowbridge.pipeline.quantizing import Quantized, Quantizing, with_float_model_checked
from glowbridge.pipeline.reading import choose_back_end, read_subject, survey_model
from glowbridge.progress import Progress, silent
from glowbridge.targets import TARGETS
from glowbridge.verify import Subject, Verification, verify_bundle, with_text_checked

_NO_OPTIONS = ModelOptions()


def inspect_path(
    path: Path, options: ModelOptions, *, for_glow: bool = False, progress: Progress = silent
) -> Inspection:
    if is_model_folder(path) or (not path.is_dir() and path.suffix != ".json"):
        source, survey = survey_model(path, None, options, progress)
        if options.quantize and not survey.blockers:
            subject = Subject(source, survey.options, survey.network)
            network = Quantizing(subject, options.quantize, progress).result.network
            survey = survey_network(network, survey.options)
        return describe(source, survey, all_blockers(survey, choose_back_end(for_glow)))
    if options != _NO_OPTIONS or for_glow:
        raise UsageError(f"{path} is compiled already, so it takes no flags; inspect its model")
    with snapshot(path) as folder:
        kept = _read_again(folder, progress=progress)
        found = describe(kept.source, survey_network(kept.network, kept.options), blockers=())
        return found.of_bundle(read_manifest(folder))


def verify_again(
    folder: Path,
    model: Path | None = None,
    inputs: Mapping[str, Array] | None = None,
    code: ModelOptions = _NO_OPTIONS,
    *,
    pybind: bool = False,
    progress: Progress = silent,
) -> Verification:
    """Verify a bundle against `model`, or else against the model that it keeps.

    Of `code`, only the options that run the user's code are used, to read `model`.
    """
    if model is None and code != _NO_OPTIONS:
        raise UsageError("--module and --trust-pickle say how to read --model, which is missing")
    with snapshot(folder) as copy:
        return _verify_again(copy, model, inputs, code, pybind, progress)


def _verify_again(
    folder: Path,
    model: Path | None,
    inputs: Mapping[str, Array] | None,
    code: ModelOptions,
    pybind: bool,
    progress: Progress,
) -> Verification:
    given, manifest = _read_again(folder, model, code, progress), read_manifest(folder)
    original = cache(lambda: _read_again(folder) if model else given)
    own = cache(lambda: _as_compiled(folder, original()))
    making = making_of(own, flags_like(manifest)) if manifest.target in TARGETS else None
    subject, is_before = given, False
    if given.options.quantize:
        # `given` is the float model that the bundle was quantized from, or the quantized one.
        is_before = model is None or _conversions(given) < _conversions(own())
        kept = replace(given.network, kept_float=own().network.kept_float)
        subject = own() if is_before else replace(given, network=kept)
    verification = verify_bundle(
        folder, subject, inputs, pybind=pybind, making=making, progress=progress
    )
    if is_before and model:
        verification = with_float_model_checked(verification, original(), given, progress)
    verification = with_text_checked(verification, folder, given, progress)
    if model is None and Origin.of(manifest).kind != "onnx":
        return verification.noting(
            "the reference is the ONNX export that the bundle keeps, not the PyTorch module or the "
            "TensorFlow graph, so the export itself is not checked here"
        )
    return verification


def reopen(folder: Path, progress: Progress = silent) -> Subject:
    """A bundle's network, and the model that another runtime would be given in its place."""
    original = _read_again(folder, progress=progress)
    compiled, how = _as_compiled(folder, original), original.options.quantize
    # Other runtimes expand int8 weights on every call, so the float model is their fair form.
    is_float = how is not None and how.mode == "weights"
    return replace(original, network=compiled.network) if is_float else compiled


def _as_compiled(folder: Path, original: Subject) -> Subject:
    if original.options.quantize is None:
        return original
    manifest = read_manifest(folder)
    kept = read_file(folder_of(folder), manifest, quantized_file(manifest.name))
    proto = onnx.load_model_from_string(kept)
    return Quantized.of(original, proto, original.options.quantize.keep_float).subject


def _conversions(subject: Subject) -> int:
    return sum(node.op_type == "DequantizeLinear" for node in subject.network.model.graph)


def _read_again(
    folder: Path,
    model: Path | None = None,
    code: ModelOptions = _NO_OPTIONS,
    progress: Progress = silent,
) -> Subject:
    """Read a bundle's model again, with the flags that it was compiled with.

    `folder` is a `snapshot`, so its files have been checked.
    """
    manifest = read_manifest(folder)
    kept = folder_of(folder) / reference_file(manifest.name)
    origin = Origin.of(manifest)
    options = origin.options_for_another(manifest, code) if model else origin.options
    if model and is_model_folder(model):
        options = replace(options, capacity=manifest.capacity)
    if not has_signatures(model):  # An ONNX model is that one entry point already.
        options = replace(options, signature=None)
    return read_subject(model or kept, None, options, progress)
