"""Strings the stages together. The command line and the Python API both call this."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from glowbridge import runtime
from glowbridge.backends import builtin, glow
from glowbridge.bench import Benchmark, bench_bundle
from glowbridge.bundle.folder import check_files, folder_of, read_manifest, write_files
from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.names import bundle_name
from glowbridge.errors import GlowbridgeError, UsageError, VerificationError
from glowbridge.flags import BuildFlags, resolve_state_names
from glowbridge.frontend import Source, load_model
from glowbridge.loader import assemble
from glowbridge.network import Array, Network
from glowbridge.normalize import normalize, to_onnx, unroll
from glowbridge.options import BuildOptions, GlowOptions, InputShape, ModelOptions
from glowbridge.origin import Origin, reference_file
from glowbridge.outputs import check_file, check_folder
from glowbridge.progress import Progress, silent
from glowbridge.targets import resolve_target
from glowbridge.verify import Subject, Verification, verify_bundle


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
    subject = _read(model, example_inputs, options, progress)
    files = _build(subject, flags, progress)
    with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
        trial = Path(scratch)
        write_files(files, trial)
        manifest = read_manifest(trial)
        if flags.verify:
            verification = verify_bundle(trial, subject, pybind=flags.pybind, progress=progress)
        else:
            verification = Verification.not_run("verification was turned off")
    if verification.status != "failed":
        write_files(files, output)
    return Compilation(manifest, verification)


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
    subject = _read(model, None, options, progress)
    if for_glow:
        network = glow.legalize_for_export(subject.network)
    else:
        network = unroll(subject.network) if unrolled else subject.network
    write_files({output.name: to_onnx(network).SerializeToString()}, output.parent)
    return replace(network, notices=(*subject.source.notices, *network.notices))


def verify_again(
    folder: Path,
    model: Path | None = None,
    inputs: Mapping[str, Array] | None = None,
    *,
    pybind: bool = False,
    progress: Progress = silent,
) -> Verification:
    """Verify a bundle against `model`, or else against the model that it keeps."""
    subject = reopen(folder, model, progress)
    verification = verify_bundle(folder, subject, inputs, pybind=pybind, progress=progress)
    if model is None and Origin.of(read_manifest(folder)).kind == "pytorch":
        return verification.noting(
            "the reference is the ONNX export that the bundle keeps, not the PyTorch module, "
            "so the export itself is not checked here"
        )
    return verification


def bench_again(folder: Path, progress: Progress = silent) -> Benchmark:
    """Time a bundle beside its peers. Glow is one of them when the environment names it."""
    bundle, subject = runtime.load(folder), reopen(folder, progress=progress)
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
    flags = BuildFlags(
        like.name,
        resolve_target(like.target),
        optimize="speed",
        cc=None,
        unroll=False,
        weights_text=False,
        verify=True,
        pybind=False,
        glow=GlowOptions(),
    )
    write_files(_build(subject, flags, progress), folder)
    verification = verify_bundle(folder, subject, progress=progress)
    if verification.status == "failed":
        raise VerificationError(verification.summary)
    return runtime.load(folder)


def reopen(folder: Path, model: Path | None = None, progress: Progress = silent) -> Subject:
    """Read a bundle's model again, with the flags that it was compiled with."""
    manifest = read_manifest(folder)
    check_files(folder_of(folder), manifest)
    kept = folder_of(folder) / reference_file(manifest.name)
    return _read(model or kept, None, Origin.of(manifest).options, progress)


def _read(model: Any, example_inputs: Any, options: ModelOptions, progress: Progress) -> Subject:
    progress("reading the model")
    source = load_model(model, example_inputs, options)
    options = _completed(options, source)
    progress("normalizing")
    return Subject(source, options, normalize(source.proto, options))


def _completed(options: ModelOptions, source: Source) -> ModelOptions:
    """The options, with what only the model can settle. Examples give shapes that no flag does."""
    inputs = {value.name for value in source.proto.graph.input}
    shapes = {
        name: InputShape(example.shape)
        for name, example in source.examples.items()
        if name in inputs and name not in options.constants and example.size
    }
    return resolve_state_names(replace(options, shapes={**shapes, **options.shapes}), inputs)


def _build(subject: Subject, flags: BuildFlags, progress: Progress) -> dict[str, bytes]:
    source = subject.source
    name = flags.name or bundle_name(source.name)
    build = BuildOptions(name, flags.target, flags.optimize, flags.cc, flags.glow)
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
    )
