"""Times a bundle beside other ways of running its model."""

from glowbridge.bench.benchmark import Benchmark, bench_bundle

__all__ = ["Benchmark", "bench_bundle"]
