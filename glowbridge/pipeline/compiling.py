"""The jobs that write: `compile` and `normalize`."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from glowbridge.backends import glow
from glowbridge.bundle.folder import read_manifest, write_files
from glowbridge.bundle.manifest import Manifest
from glowbridge.errors import ModelError, UsageError
from glowbridge.flags import BuildFlags
from glowbridge.limits import check_limits
from glowbridge.loader import as_shipped
from glowbridge.network import Network
from glowbridge.normalize import to_onnx, unroll
from glowbridge.options import ModelOptions
from glowbridge.outputs import check_file, check_folder
from glowbridge.pipeline.building import build_files, making_of
from glowbridge.pipeline.reading import choose_back_end, read_subject
from glowbridge.progress import Progress, silent
from glowbridge.text import TextBuilder
from glowbridge.verify import Subject, Verification, verify_bundle, with_tokenizer_checked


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
    subject = read_subject(
        model, example_inputs, options, progress, choose_back_end(bool(flags.glow))
    )
    if text is None and not flags.emit_source:
        subject, text = _with_own_tokenizer(subject)
    files = build_files(subject, flags, progress, text)
    with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
        trial = Path(scratch)
        write_files(files, trial)
        files = dict.fromkeys(files, b"")  # They hold the weights twice, and verifying needs room.
        manifest = read_manifest(trial)
        check_limits(manifest, flags.limits)
        if flags.verify:
            making = making_of(lambda: subject, flags)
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
    subject = read_subject(
        model, None, options, progress, choose_back_end(True) if for_glow else None
    )
    if for_glow:
        network = glow.legalize_for_export(subject.network)
    else:
        network = unroll(subject.network) if unrolled else subject.network
    write_files({output.name: to_onnx(network).SerializeToString()}, output.parent)
    return replace(network, notices=(*subject.source.notices, *network.notices))
