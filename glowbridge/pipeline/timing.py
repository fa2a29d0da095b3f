"""The job of `bench`."""

import os
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from glowbridge import runtime
from glowbridge.backends import glow
from glowbridge.bench import Benchmark, Contest, bench_bundle
from glowbridge.bundle.folder import snapshot, write_files
from glowbridge.bundle.manifest import Manifest
from glowbridge.errors import BundleError, GlowbridgeError, UsageError, VerificationError
from glowbridge.options import BuildOptions, GlowOptions
from glowbridge.pipeline.building import build_files, flags_like
from glowbridge.pipeline.examining import reopen
from glowbridge.progress import Progress, silent
from glowbridge.verify import Subject, verify_bundle


def bench_again(
    folder: Path, progress: Progress = silent, *, layers: bool = False, tflite: Path | None = None
) -> Benchmark:
    """Time a bundle beside its peers. Glow is one of them when the environment names it."""
    if tflite and not find_spec("ai_edge_litert"):
        raise UsageError("--tflite needs LiteRT; install it with: pip install 'glowbridge[bench]'")
    with snapshot(folder) as copy:
        bundle = runtime.load(copy)
        if emulator := bundle._emulator:
            emulator.refuse_timing()
        manifest = bundle.manifest
        contest = Contest(tflite=tflite, layers=_build_for_layers(manifest) if layers else None)
        subject = reopen(copy, progress=progress)
    with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
        if manifest.backend != "glow" and os.environ.get(glow.ENVIRONMENT_VARIABLE):
            try:
                rival = _build_with_glow(subject, manifest, Path(scratch), progress)
                contest = replace(contest, rivals={"Glow": rival})
            except GlowbridgeError as error:
                contest = replace(contest, notes=(f"Glow is left out: {error}",))
        return bench_bundle(bundle, subject, contest, progress)


def _build_for_layers(manifest: Manifest) -> BuildOptions:
    if manifest.backend == "glow":
        raise BundleError(
            "--layers times the built-in back end's kernel calls, and Glow made this bundle; "
            "leave the flag out, or compile with --backend builtin"
        )
    flags = flags_like(manifest)
    return BuildOptions(manifest.name, flags.target, flags.optimize)


def _build_with_glow(
    subject: Subject, like: Manifest, folder: Path, progress: Progress
) -> runtime.Bundle:
    flags = replace(flags_like(like), optimize="speed", glow=GlowOptions())
    write_files(build_files(subject, flags, progress), folder)
    verification = verify_bundle(folder, subject, progress=progress)
    if verification.status == "failed":
        raise VerificationError(verification.summary)
    return runtime.load(folder)
