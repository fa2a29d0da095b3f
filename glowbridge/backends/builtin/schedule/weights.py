"""Tiles and packs the right operand of a product, and picks its form in `panels.hpp`."""

from dataclasses import dataclass

import numpy as np

from glowbridge.backends.builtin.ir.builder import allocate, constant
from glowbridge.backends.builtin.ir.calls import Aggregate
from glowbridge.backends.builtin.ir.int8_constant import Int8Constant
from glowbridge.backends.builtin.ir.views import FLOAT, View
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.packing import pack, pad_to_lanes
from glowbridge.backends.builtin.schedule.tiling import Tiling, choose_tiling, prefetch_shares
from glowbridge.core.arrays import Array

# A run-time operand larger than this is worth packing, once it is read by enough tiles.
_UNPACKED_BYTES = 32 << 10
_TILES_TO_REPAY_PACKING = 4
_SPLIT_K_REGISTERS = 16
_GROUP = 4  # the vectors whose chained bytes share a vector of words
# Enough sums to hide latency, which leave a few of 16 registers for the words.
_CHAINED_VECTORS = 12


@dataclass(frozen=True)
class Weights:
    """(count, depth, columns), ready for a tiling."""

    tiling: Tiling
    depth: int
    data: View
    batch_pitch: int
    row_pitch: int = 0  # of what isn't packed
    coding: str | None = None  # of bytes
    scales: View | None = None
    zeros: View | None = None

    def reader(self, block_rows: int, context: Context) -> Aggregate:
        """The struct that reads it, where each panel serves `block_rows` rows in turn."""
        tiling, target = self.tiling, context.target
        if self.coding:
            once = context.for_speed and block_rows > tiling.rows
            widened = allocate([self.depth, tiling.vectors * target.lanes], FLOAT) if once else None
            members = (self.data, self.scales, self.zeros, widened)
            return Aggregate("Int8Weights", (f"Encoding::{self.coding}", once), members)
        if context.for_speed and target.lanes > 1 and not self.row_pitch:
            if block_rows == tiling.rows == 1 and target.registers >= _SPLIT_K_REGISTERS:
                return Aggregate("SplitKWeights", (), (self.data,))
            floats = self.batch_pitch or self.data.size
            if count := prefetch_shares(floats, block_rows, tiling.rows, target):
                return Aggregate("PrefetchedWeights", (count,), (self.data,))
        return Aggregate("FloatWeights", (), (self.data,))

    def as_matrix(self, block_rows: int, context: Context) -> Aggregate:
        reader = self.reader(block_rows, context)
        return Aggregate("Matrix", (self.tiling.template, reader), (reader,))


def prepare_weights(b: View, rows: int, context: Context) -> Weights:
    """(count, depth, columns), for products with `rows` rows."""
    count, depth, columns = b.shape
    if count == 1 and b.buffer.int8_parts:
        if (b, rows) not in context.prepared:
            stored = b.at(0, 0).int8
            found = stored and stored.per_channel(shared=[0])
            context.prepared[b, rows] = found and _bytes(found, rows, context)
        if isinstance(weights := context.prepared[b, rows], Weights):
            return weights
    tiling = choose_tiling(rows, columns, depth, context)
    usable = not b.is_constant and b.strides[1] and b.strides[2] == 1
    usable = usable and columns % context.target.lanes == 0
    large = 4 * depth * columns > _UNPACKED_BYTES and rows >= _TILES_TO_REPAY_PACKING * tiling.rows
    if usable and not (large and context.for_speed):
        return Weights(tiling, depth, b, b.strides[0], b.strides[1])
    packed = pack(b, tiling.vectors, tiling.tail_vectors, context)
    return Weights(tiling, depth, packed, packed.size // count if count > 1 else 0)


def _bytes(found: Int8Constant, rows: int, context: Context) -> Weights:
    (depth, columns), lanes = found.values.shape, context.target.lanes
    steps = pad_to_lanes(constant(found.values), context)
    coding = _coding(found, rows, context)
    if coding == "kChained":
        vectors = steps.shape[1] // lanes
        width = min(vectors - vectors % _GROUP, _CHAINED_VECTORS)
        tiling = Tiling(1, width, 0, vectors % width, columns % lanes > 0)
        steps = constant(_chained_panels(steps.array(), width * lanes, lanes))
    else:
        tiling = choose_tiling(rows, columns, depth, context)

    def per_column(values: Array) -> View:
        return pad_to_lanes(constant(values), context)

    # A column of zeros may have any scale, which would magnify its neighbour's rounding error.
    scales = per_column(found.scale * (found.values != found.zero_point).any(axis=0))
    zeros = per_column(found.zero_point) if coding == "kAsymmetric" else None
    packed = pack(steps.insert_axis(0), tiling.vectors, tiling.tail_vectors, context)
    return Weights(tiling, depth, packed, 0, coding=coding, scales=scales, zeros=zeros)


def _coding(found: Int8Constant, rows: int, context: Context) -> str:
    if found.zero_point.any():
        return "kAsymmetric"
    lanes = context.target.lanes
    roomy = context.target.registers > _CHAINED_VECTORS and found.scale.size >= _GROUP * lanes
    pays = context.for_speed and rows == 1 and lanes > 1 and roomy
    return "kChained" if pays and found.values.min() > np.iinfo(np.int8).min else "kSymmetric"


def _chained_panels(steps: Array, width: int, lanes: int) -> Array:
    """Chains each panel that is a whole number of groups."""
    panels = np.split(steps, range(width, steps.shape[1], width), axis=1)
    return np.hstack([p if p.shape[1] % (_GROUP * lanes) else _chained(p, lanes) for p in panels])


def _chained(panel: Array, lanes: int) -> Array:
    digits = panel.reshape(len(panel), -1, _GROUP, lanes).swapaxes(2, 3).reshape(panel.shape).copy()
    for place in range(1, panel.shape[1]):
        if place % _GROUP or place >= _GROUP * lanes:
            digits[:, place] -= digits[:, place - 1] < 0  # a negative number borrows
    return digits
