"""Times a bundle beside other ways of running its model."""

from glowbridge.tools.bench.driver import bench_folder

__all__ = ["bench_folder"]
