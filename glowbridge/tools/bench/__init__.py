"""`glowbridge bench`: times a bundle against other runtimes, its "peers", on the same model."""

from glowbridge.tools.bench.driver import bench_folder

__all__ = ["bench_folder"]
