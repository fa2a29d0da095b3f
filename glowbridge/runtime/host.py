"""Runs a bundle's object and loader in this process, with no compiler installed."""

import os
from pathlib import Path

import numpy as np

from glowbridge.bundle.folder import read_file
from glowbridge.bundle.manifest import Manifest
from glowbridge.core import _native
from glowbridge.core.errors import BundleError
from glowbridge.runtime.objects import build_objects, loader_functions
from glowbridge.runtime.regions import Region, RegionRunner, Regions, guarded_size, region_sizes
from glowbridge.targets import TARGETS, toolchain


class HostRunner(RegionRunner):
    """The Runner that calls the loader's C functions through the package's own extension."""

    def __init__(self, folder: Path, manifest: Manifest, scratch: Path) -> None:
        name = manifest.name
        weights = read_file(folder, manifest, f"{name}.weights.bin")
        regions = [
            Region.within(title, np.empty(guarded_size(size), np.uint8), size)
            for title, size in region_sizes(manifest.memory).items()
        ]
        objects = build_objects(folder, manifest, TARGETS[manifest.target], scratch)
        path = toolchain.link_shared(objects)
        try:
            self._library = _native.Library(
                os.fsencode(path), loader_functions(manifest), *(r.contents for r in regions)
            )
        except RuntimeError as error:
            raise BundleError(f"can't load {folder / name}.o: {error}") from error
        super().__init__(manifest, weights, Regions(*regions), self._library)

    def time_calls(self, count: int) -> float:
        self._check(self._library.run())
        return self._library.time_calls(count)
