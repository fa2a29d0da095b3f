"""The cost model that compares the ways to compute a float convolution by Winograd's method."""

import math

from glowbridge.backends.builtin.ir.primitives import Convolution
from glowbridge.backends.builtin.schedule.tiling import fits_in_cache
from glowbridge.backends.builtin.schedule.toom_cook import Transform
from glowbridge.bundle.compiled import aligned
from glowbridge.targets import Target

# A transform with twice the error or twice the stored weights must be 5% faster to be chosen.
_PENALTY_EXPONENT = 0.07

_SUMS_IN_FLIGHT = 8  # Two multiply-adds start in each cycle, and each takes four cycles.
_CACHE_BYTES_PER_CYCLE = 24
_MEMORY_BYTES_PER_CYCLE = 5.5
_TILES_TO_HIDE_MEMORY = 24  # Multiplying this many tiles hides the wait for uncached weights.
# On the fly, a block of tiles takes this many cycles for each vector of transformed weights.
_WEIGHT_TRANSFORM_CYCLES = 2.2
# Its products are summed in chunks of channels, and each chunk costs as much as this many more.
_CHUNK_OVERHEAD = 3.2
MIN_CHUNK = 16  # A chunk may always have this many channels, whatever the size of the cache.


class Winograd:
    """One way to compute a layer by Winograd's method: a transform for each axis, and its cost.

    The transformed weights are either stored in the bundle, or made on the fly from the plain ones.
    """

    def __init__(
        self, y: Transform, x: Transform, layer: Convolution, target: Target, is_stored: bool
    ) -> None:
        self.y, self.x, self.target, self.is_stored = y, x, target, is_stored
        self.batch, *_, self.channels = layer.x.shape
        self.filters = layer.out.shape[-1]
        # Each point has one matrix product of (tiles, depth) by (depth, columns).
        self.points = y.points * x.points
        self.tiles = int(self.batch) * y.most_tiles * x.most_tiles
        self.depth = y.pieces * x.pieces * self.channels
        self.columns = aligned(self.filters, target.lanes)
        self.weight_floats = self.points * self.depth * self.columns
        plain_floats = y.axis.taps * x.axis.taps * self.channels * self.columns
        self.floats_read = self.weight_floats if is_stored else plain_floats
        self.error_growth = y.error_growth * x.error_growth

    @property
    def block_tiles(self) -> int:
        """The fewest tiles in a block that keep the CPU busy, so that the scratch stays cached."""
        if self.is_stored and fits_in_cache(self.weight_floats, self.target):
            return min(max(4, _SUMS_IN_FLIGHT * self.target.lanes // self.columns), self.tiles)
        return -(-self.tiles // max(self.tiles // _TILES_TO_HIDE_MEMORY, 1))

    def chunk(self, most: int) -> int:
        """Returns how many channels to transform at once on the fly. It divides their number."""
        return max(n for n in range(1, most + 1) if self.channels % n == 0)

    def cycles(self) -> float:
        """Estimates the layer's cycles. With a single point, this models the direct kernel."""
        lanes, points = self.target.lanes, self.points
        vectors = self.columns // lanes
        # A multiply-add takes half a cycle, unless it waits for a load of its own or another sum.
        pace = max(0.5 if vectors > 1 else 0.65, 4 / (self.tiles * vectors))
        products = points * self.tiles * vectors * (self.depth + 2) * pace
        if not self.is_stored:
            transformed = -(-self.tiles // self.block_tiles) * self.weight_floats / lanes
            products *= 1 + _CHUNK_OVERHEAD / self.chunk(MIN_CHUNK)
            products += transformed * _WEIGHT_TRANSFORM_CYCLES
        cached = 4 * self.floats_read <= 2 * self.target.cache_bytes
        bandwidth = _CACHE_BYTES_PER_CYCLE if cached else _MEMORY_BYTES_PER_CYCLE
        fetches = 4 * self.floats_read / bandwidth
        # Arithmetic and fetching overlap, but not perfectly.
        multiplying = max(products, fetches) + 0.15 * min(products, fetches)
        if points == 1:
            return multiplying
        # Transforming one vector at one point, in either direction, was measured to take this long.
        per_point = 1 + (self.y.points + self.x.points) / 5
        # A run is a stretch of inputs that are adjacent in memory.
        run = self.channels * (self.x.axis.stride if self.x.axis.dilation == 1 else 1)
        runs = self.depth / run
        # The 12 and the 200 are overheads in cycles, for each run and for the whole call.
        each_tile = (runs * -(-run // lanes) + vectors) * points * per_point + 12 * (runs + 1)
        return multiplying + self.tiles * each_tile + 200

    def cost(self) -> float:
        """Returns the cycles, with a penalty for rounding error and for the size of the weights."""
        if not self.is_stored:  # Summing in chunks more than makes up for a larger tile's error.
            return self.cycles()
        return self.cycles() * math.pow(self.error_growth * self.weight_floats, _PENALTY_EXPONENT)
