"""What `--emit-source` leaves out."""

from collections.abc import Mapping

from glowbridge.bundle.manifest import Manifest


def without_trial_object(
    manifest: Manifest, files: Mapping[str, bytes]
) -> tuple[Manifest, dict[str, bytes]]:
    """A bundle of source is verified through the object compiled from it, and ships without."""
    if not manifest.emitted_source:
        return manifest, dict(files)
    code = f"{manifest.name}.o"
    checksums = {file: digest for file, digest in manifest.checksums.items() if file != code}
    manifest = manifest.model_copy(update={"checksums": checksums})
    kept = {file: files[file] for file in checksums}
    return manifest, {**kept, f"{manifest.name}.json": manifest.to_json()}
