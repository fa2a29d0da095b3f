"""Strings the stages together. The command line and the Python API both call this."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from glowbridge import runtime
from glowbridge.backends import builtin, glow
from glowbridge.backends.builtin.lower import lower
from glowbridge.backends.builtin.rules import RULES as BUILTIN_RULES
from glowbridge.backends.glow.rules import RULES as GLOW_RULES
from glowbridge.bench import Benchmark, bench_bundle
from glowbridge.bundle.folder import check_files, folder_of, read_manifest, write_files
from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.names import bundle_name
from glowbridge.errors import (
    BlockedError,
    GlowbridgeError,
    ModelError,
    UsageError,
    VerificationError,
)
from glowbridge.flags import BuildFlags, resolve_state_names
from glowbridge.frontend import Source, is_model_folder, load_model
from glowbridge.inspection import BackEnd, Inspection, all_blockers, describe
from glowbridge.limits import check_limits
from glowbridge.loader import as_shipped, assemble
from glowbridge.network import Array, Network
from glowbridge.normalize import normalize, survey_blocked, survey_network, to_onnx, unroll
from glowbridge.options import BuildOptions, GlowOptions, InputShape, ModelOptions
from glowbridge.origin import Origin, reference_file
from glowbridge.outputs import check_file, check_folder
from glowbridge.progress import Progress, silent
from glowbridge.recurrence import RECURRENT_OPERATORS
from glowbridge.shape_order import Reading, read_in_either_order
from glowbridge.targets import TARGETS, resolve_target
from glowbridge.text import TextBuilder
from glowbridge.verify import Making, Subject, Verification, verify_bundle, with_tokenizer_checked

_NO_OPTIONS = ModelOptions()


@dataclass(frozen=True)
class Compilation:
    """What `compile_model` made. After a failed verification, nothing was written."""

    manifest: Manifest
    verification: Verification


def compile_model(
    model: Any,
    example_inputs: Any,
    output: Path,
    options: ModelOptions,
    flags: BuildFlags,
    progress: Progress = silent,
) -> Compilation:
    check_folder(output)
    if flags.glow:
        glow.find_program(flags.glow.program)  # before the slow steps
    text = TextBuilder(flags.text) if flags.text else None
    subject = _read(model, example_inputs, options, progress, _back_end(bool(flags.glow)))
    if text is None and not flags.emit_source:
        subject, text = _with_own_tokenizer(subject)
    files = _build(subject, flags, progress, text)
    with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
        trial = Path(scratch)
        write_files(files, trial)
        files = dict.fromkeys(files, b"")  # They hold the weights twice, and verifying needs room.
        manifest = read_manifest(trial)
        check_limits(manifest, flags.limits)
        if flags.verify:
            making = _making(lambda: subject, flags)
            verification = verify_bundle(
                trial, subject, pybind=flags.pybind, making=making, progress=progress
            )
            verification = with_tokenizer_checked(verification, trial)
        else:
            verification = Verification.not_run("verification was turned off")
        files = {name: (trial / name).read_bytes() for name in files}
    manifest, files = as_shipped(manifest, files)
    if verification.status != "failed":
        write_files(files, output)
    return Compilation(manifest, verification)


def _with_own_tokenizer(subject: Subject) -> tuple[Subject, TextBuilder | None]:
    """A tokenizer that only came with the model is no reason to refuse the model."""
    source = subject.source
    try:
        return subject, TextBuilder(source.text) if source.text else None
    except ModelError as error:
        notices = (*source.notices, f"the bundle takes token ids, and no text: {error}.")
        return replace(subject, source=replace(source, notices=notices)), None


def normalize_model(
    model: Path,
    output: Path,
    options: ModelOptions,
    *,
    unrolled: bool,
    for_glow: bool = False,
    progress: Progress = silent,
) -> Network:
    if for_glow and not unrolled:
        raise UsageError("--for glow always unrolls, so it can't go with --no-unroll")
    check_file(output, made_from=model)
    subject = _read(model, None, options, progress, _back_end(True) if for_glow else None)
    if for_glow:
        network = glow.legalize_for_export(subject.network)
    else:
        network = unroll(subject.network) if unrolled else subject.network
    write_files({output.name: to_onnx(network).SerializeToString()}, output.parent)
    return replace(network, notices=(*subject.source.notices, *network.notices))


def inspect_path(
    path: Path, options: ModelOptions, *, for_glow: bool = False, progress: Progress = silent
) -> Inspection:
    if is_model_folder(path) or (not path.is_dir() and path.suffix != ".json"):
        source, survey = _survey(path, None, options, progress)
        return describe(source, survey, all_blockers(survey, _back_end(for_glow)))
    if options != _NO_OPTIONS or for_glow:
        raise UsageError(f"{path} is compiled already, so it takes no flags; inspect its model")
    kept = reopen(path, progress=progress)
    found = describe(kept.source, survey_network(kept.network, kept.options), blockers=())
    return found.of_bundle(read_manifest(path))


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
    subject, manifest = reopen(folder, model, code, progress), read_manifest(folder)
    own = partial(reopen, folder) if model else lambda: subject
    making = _making(own, _flags_like(manifest)) if manifest.target in TARGETS else None
    verification = verify_bundle(
        folder, subject, inputs, pybind=pybind, making=making, progress=progress
    )
    verification = with_tokenizer_checked(verification, folder)
    if model is None and Origin.of(read_manifest(folder)).kind != "onnx":
        return verification.noting(
            "the reference is the ONNX export that the bundle keeps, not the PyTorch module or the "
            "TensorFlow graph, so the export itself is not checked here"
        )
    return verification


def bench_again(folder: Path, progress: Progress = silent) -> Benchmark:
    """Time a bundle beside its peers. Glow is one of them when the environment names it."""
    bundle = runtime.load(folder)
    if emulator := bundle._emulator:
        emulator.refuse_timing()
    subject = reopen(folder, progress=progress)
    if bundle.manifest.backend == "glow" or not os.environ.get(glow.ENVIRONMENT_VARIABLE):
        return bench_bundle(bundle, subject, progress)
    with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
        try:
            rival = _build_with_glow(subject, bundle.manifest, Path(scratch), progress)
        except GlowbridgeError as error:
            return bench_bundle(bundle, subject, progress, notes=[f"Glow is left out: {error}"])
        return bench_bundle(bundle, subject, progress, rivals={"Glow": rival})


def _build_with_glow(
    subject: Subject, like: Manifest, folder: Path, progress: Progress
) -> runtime.Bundle:
    flags = replace(_flags_like(like), optimize="speed", glow=GlowOptions())
    write_files(_build(subject, flags, progress), folder)
    verification = verify_bundle(folder, subject, progress=progress)
    if verification.status == "failed":
        raise VerificationError(verification.summary)
    return runtime.load(folder)


def _flags_like(manifest: Manifest) -> BuildFlags:
    """The flags that a bundle records, and the defaults of the others."""
    return BuildFlags(
        manifest.name,
        resolve_target(manifest.target, manifest.float_abi),
        optimize="size" if manifest.optimize == "size" else "speed",
        cc=None,
        unroll=False,
        weights_text=False,
        verify=True,
        pybind=False,
        glow=GlowOptions() if manifest.backend == "glow" else None,
    )


def _making(own: Callable[[], Subject], flags: BuildFlags) -> Making:
    own = cache(own)
    return Making(own, lambda network: _build(replace(own(), network=network), flags, silent))


def reopen(
    folder: Path,
    model: Path | None = None,
    code: ModelOptions = _NO_OPTIONS,
    progress: Progress = silent,
) -> Subject:
    """Read a bundle's model again, with the flags that it was compiled with."""
    manifest = read_manifest(folder)
    check_files(folder_of(folder), manifest)
    kept = folder_of(folder) / reference_file(manifest.name)
    origin = Origin.of(manifest)
    options = origin.options_for_another(manifest, code) if model else origin.options
    if model and is_model_folder(model):
        options = replace(options, capacity=manifest.capacity)
    return _read(model or kept, None, options, progress)


def _back_end(for_glow: bool) -> BackEnd:
    if for_glow:  # which gets recurrent layers unrolled
        return BackEnd("Glow", glow.legalize, {*GLOW_RULES, *RECURRENT_OPERATORS})
    return BackEnd("the built-in back end", lower, BUILTIN_RULES)


def _read(
    model: Any,
    example_inputs: Any,
    options: ModelOptions,
    progress: Progress,
    back_end: BackEnd | None = None,
) -> Subject:
    """If the model doesn't normalize, the error names what `back_end` would refuse as well."""
    source, survey = _survey(model, example_inputs, options, progress)
    if survey.blockers:
        raise BlockedError(all_blockers(survey, back_end) if back_end else survey.blockers)
    return Subject(source, survey.options, survey.network)


def _survey(model: Any, example_inputs: Any, options: ModelOptions, progress: Progress) -> Reading:
    return read_in_either_order(partial(_read_once, model, example_inputs, progress), options)


def _read_once(
    model: Any, example_inputs: Any, progress: Progress, options: ModelOptions
) -> Reading:
    progress("reading the model")
    source = load_model(model, example_inputs, options)
    options = _completed(options, source)
    progress("normalizing")
    try:
        return source, survey_network(normalize(source.proto, options), options)
    except BlockedError as error:
        return source, survey_blocked(source.proto, options, error.blockers)


def _completed(options: ModelOptions, source: Source) -> ModelOptions:
    """The options, with what only the model can settle. Examples give shapes that no flag does."""
    inputs = {value.name for value in source.proto.graph.input}
    shapes = {
        name: InputShape(example.shape)
        for name, example in source.examples.items()
        if name in inputs and name not in options.constants and example.size
    }
    return resolve_state_names(
        source.without_dropped(replace(options, shapes={**shapes, **options.shapes})), inputs
    )


def _build(
    subject: Subject, flags: BuildFlags, progress: Progress, text: TextBuilder | None = None
) -> dict[str, bytes]:
    source = subject.source
    name = flags.name or bundle_name(source.name)
    build = BuildOptions(
        name, flags.target, flags.optimize, flags.cc, flags.glow, flags.interface, flags.emit_source
    )
    network = unroll(subject.network) if flags.unroll else subject.network
    compiled = (glow if flags.glow else builtin).compile_network(network, build, progress)
    progress("generating the loader")
    return assemble(
        network,
        compiled,
        build,
        source=Origin(source.kind, subject.options).record(),
        extra_files={reference_file(name): source.proto.SerializeToString(deterministic=True)},
        notices=(*source.notices, *network.notices),
        weights_text=flags.weights_text,
        extend=text.extend if text else None,
    )
