"""Times a bundle beside other ways of running its model."""

from glowbridge.tools.bench.benchmark import Benchmark
from glowbridge.tools.bench.job import bench_again

__all__ = ["Benchmark", "bench_again"]
