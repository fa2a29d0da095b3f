"""From a normalized model to a bundle's files."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import onnx

from glowbridge.backends import builtin, glow
from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.names import bundle_name
from glowbridge.flags import BuildFlags
from glowbridge.loader import Extension, assemble
from glowbridge.metadata import serialize_without_metadata
from glowbridge.network import Network
from glowbridge.normalize import unroll
from glowbridge.options import BuildOptions, GlowOptions
from glowbridge.origin import Origin, quantized_file, reference_file
from glowbridge.progress import Progress, silent
from glowbridge.targets import resolve_target
from glowbridge.verify import Making, Subject


def flags_like(manifest: Manifest) -> BuildFlags:
    """The flags that a bundle records, and the defaults of the others."""
    return BuildFlags(
        manifest.name,
        resolve_target(manifest.target, manifest.float_abi),
        optimize="size" if manifest.optimize == "size" else "speed",
        unroll=manifest.unrolled,
        glow=GlowOptions() if manifest.backend == "glow" else None,
    )


def making_of(own: Callable[[], Subject], flags: BuildFlags) -> Making:
    own = cache(own)

    def rebuild(network: Network) -> dict[str, bytes]:
        return build_files(replace(own(), network=network), flags, silent)

    def rebuild_for_host(network: Network) -> dict[str, bytes]:
        here = BuildFlags(flags.name, resolve_target("host"), flags.optimize, unroll=flags.unroll)
        return build_files(replace(own(), network=network), here, silent)

    return Making(own, rebuild, for_host=Making(own, rebuild_for_host))


def build_files(
    subject: Subject,
    flags: BuildFlags,
    progress: Progress,
    extend: Extension | None = None,
    quantized: onnx.ModelProto | None = None,
) -> dict[str, bytes]:
    """`quantized` is the model that the subject's network comes from, if not its source."""
    source = subject.source
    name = flags.name or bundle_name(source.name)
    build = BuildOptions(
        name, flags.target, flags.optimize, flags.cc, flags.glow, flags.interface, flags.emit_source
    )
    network = unroll(subject.network) if flags.unroll else subject.network
    compiled = (glow if flags.glow else builtin).compile_network(network, build, progress)
    progress("generating the loader")
    kept = {reference_file(name): source.proto}
    if quantized is not None:
        kept[quantized_file(name)] = quantized
    return assemble(
        network,
        compiled,
        build,
        source=Origin(source.kind, subject.options).record(),
        extra_files={file: serialize_without_metadata(model) for file, model in kept.items()},
        notices=(*source.notices, *network.notices),
        unrolled=flags.unroll,
        weights_text=flags.weights_text,
        extend=extend,
    )
