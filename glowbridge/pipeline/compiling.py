"""The jobs that write: `compile` and `normalize`."""

import os
import shlex
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from glowbridge.backends import glow
from glowbridge.bundle.folder import read_files, read_manifest, write_files
from glowbridge.bundle.manifest import Manifest
from glowbridge.depfile import make_rules
from glowbridge.errors import ModelError, UsageError
from glowbridge.flags import BuildFlags
from glowbridge.limits import check_limits
from glowbridge.loader import Extension, as_shipped
from glowbridge.metadata import serialize_without_metadata
from glowbridge.network import Network
from glowbridge.normalize import to_onnx, unroll
from glowbridge.options import ModelOptions
from glowbridge.outputs import check_file, check_folder
from glowbridge.pipeline.building import build_files, making_of
from glowbridge.pipeline.quantizing import Quantized, Quantizing, with_float_model_checked
from glowbridge.pipeline.reading import choose_back_end, read_subject
from glowbridge.progress import Progress, silent
from glowbridge.quantize import Accuracy
from glowbridge.reads import recording_reads
from glowbridge.text import Original, TextBuilder
from glowbridge.verify import Subject, Verification, references, verify_bundle, with_text_checked


@dataclass(frozen=True)
class Compilation:
    """What `compile_model` made. After a failed verification, nothing was written."""

    manifest: Manifest
    verification: Verification
    accuracy: Accuracy | None = None  # given under `--quantize`


def compile_model(
    model: Any,
    example_inputs: Any,
    output: Path,
    options: ModelOptions,
    flags: BuildFlags,
    progress: Progress = silent,
    depfile: Path | None = None,
) -> Compilation:
    check_folder(output)
    if depfile:
        check_file(depfile, made_from=())
    if flags.glow:
        glow.find_program(flags.glow.program)  # before the slow steps
    with recording_reads(model, every_file=depfile is not None) as reads:
        made, files = _build_and_verify(model, example_inputs, options, flags, progress)
    if made.verification.status == "failed":
        return made
    if depfile:
        check_file(depfile, made_from=reads.files)
    write_files(files, output, reads.files)
    if depfile:
        written = [depfile, *(output / name for name in files)]
        rules = make_rules(
            output / f"{made.manifest.name}.json", reads, _named_files(options, flags), written
        )
        write_files({depfile.name: rules}, depfile.parent)
    return made


def _named_files(options: ModelOptions, flags: BuildFlags) -> list[object]:
    """The arguments that may name a file which only native code or another program opens."""
    programs = [glow.find_program(flags.glow.program)] if flags.glow else []
    if flags.cc:
        program, *arguments = shlex.split(flags.cc)
        programs += [Path(word) for word in (shutil.which(program) or program, *arguments)]
    return [*options.module_arguments.values(), *map(str, programs)]


def _build_and_verify(
    model: Any, example_inputs: Any, options: ModelOptions, flags: BuildFlags, progress: Progress
) -> tuple[Compilation, dict[str, bytes]]:
    text = TextBuilder(flags.text) if flags.text else None
    subject = read_subject(
        model, example_inputs, options, progress, choose_back_end(bool(flags.glow))
    )
    if text is None and not flags.emit_source:
        subject, text = _with_own_tokenizer(subject)
    quantizing = Quantizing(subject, options.quantize, progress) if options.quantize else None
    made = quantizing.result if quantizing else None
    compiled = quantizing.to_build if quantizing else subject
    extend = _text_extension(text, subject, model) if text else None
    files = build_files(compiled, flags, progress, extend, made.proto if made else None)
    with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
        trial = Path(scratch)
        write_files(files, trial)
        del files  # They hold the weights twice, and verifying needs room.
        manifest = read_manifest(trial)
        check_limits(manifest, flags.limits)
        verification = _verify(trial, subject, made, flags, progress)
        is_sound = verification.status != "failed"
        accuracy = quantizing.accuracy_of_bundle(trial) if quantizing and is_sound else None
        if quantizing and accuracy:
            quantizing.require_accuracy(accuracy)
        files = read_files(trial, manifest)
    manifest, files = as_shipped(manifest, files)
    return Compilation(manifest, verification, accuracy), files


def _verify(
    folder: Path, given: Subject, quantized: Quantized | None, flags: BuildFlags, progress: Progress
) -> Verification:
    if not flags.verify:
        return Verification.not_run("verification was turned off")
    subject = quantized.subject if quantized else given
    making = making_of(lambda: subject, flags)
    found = verify_bundle(folder, subject, pybind=flags.pybind, making=making, progress=progress)
    if quantized:
        found = with_float_model_checked(found, given, given, progress)
    return with_text_checked(found, folder, given, progress)


def _text_extension(text: TextBuilder, subject: Subject, model: Any) -> Extension:
    """The original is loaded for this call alone, so that verifying has its room."""
    is_file = isinstance(model, str | os.PathLike) and Path(model).is_file()
    folder = Path(model).parent if is_file else None

    def extend(manifest: Manifest) -> tuple[Manifest, dict[str, bytes]]:
        network, config = subject.network, subject.source.config
        original = Original(network, lambda: references.original(subject).run, config, folder)
        return text.extend(original, manifest)

    return extend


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
) -> tuple[Network, Accuracy | None]:
    if for_glow and not unrolled:
        raise UsageError("--for glow always unrolls, so it can't go with --no-unroll")
    check_file(output, made_from=[model])
    with recording_reads(model, every_file=True) as reads:
        subject = read_subject(
            model, None, options, progress, choose_back_end(True) if for_glow else None
        )
        quantizing = Quantizing(subject, options.quantize, progress) if options.quantize else None
    # A model's folder may hold an earlier result, which is no part of the model.
    in_folder = (path for path in reads.folder_contents if path.suffix != ".onnx")
    check_file(output, made_from=[*reads.files, *in_folder])
    network = quantizing.result.network if quantizing else subject.network
    if for_glow:
        network = glow.legalize_for_export(network)
    elif unrolled:
        network = unroll(network)
    accuracy = quantizing.accuracy_of_model() if quantizing else None
    if quantizing and accuracy:
        quantizing.require_accuracy(accuracy)
    write_files({output.name: serialize_without_metadata(to_onnx(network))}, output.parent)
    return replace(network, notices=(*subject.source.notices, *network.notices)), accuracy
