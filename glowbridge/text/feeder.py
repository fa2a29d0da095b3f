"""Builds a model's input arrays from token ids in NumPy, as the generated loader does in C++.

Probing and verification both use it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from glowbridge.bundle.manifest import Tensor
from glowbridge.core.arrays import Array, Arrays
from glowbridge.options.text import Role, Side

Roles = Mapping[str, Role]


@dataclass(frozen=True)
class TokenBlock:
    """The token ids for one call of the model, with any padding."""

    ids: tuple[int, ...]
    text: range  # the positions that hold the text; the others hold padding
    offset: int = 0  # how many tokens of the text went into earlier calls
    type_ids: tuple[int, ...] = ()  # for a pair, those of the text's tokens

    @classmethod
    def of(cls, ids: Sequence[int], offset: int = 0) -> "TokenBlock":
        """A block with no padding."""
        return cls(tuple(ids), range(len(ids)), offset)

    @classmethod
    def padded(cls, ids: Sequence[int], padding: Sequence[int], side: Side) -> "TokenBlock":
        if side == "right":
            return cls((*ids, *padding), range(len(ids)))
        return cls((*padding, *ids), range(len(padding), len(padding) + len(ids)))


@dataclass(frozen=True)
class Feeder:
    """Builds the inputs for a block of any length. The compiled tensors take `length` tokens."""

    tensors: Mapping[str, Tensor]  # the inputs, by name
    tokens: str
    one_hot: bool
    time_axes: Mapping[str, int]  # each input's token axis, where the graph shows it
    # constant inputs: the state and the encoder's outputs
    fixed: Arrays = field(default_factory=dict)

    @property
    def length(self) -> int:
        shape = self.tensors[self.tokens].shape
        return math.prod(shape[:-1] if self.one_hot else shape)

    def inputs(self, block: TokenBlock, roles: Roles) -> dict[str, Array]:
        """Returns the model's inputs for a block. An input that has no role is left out."""
        ids = np.array(block.ids)
        if self.one_hot:
            ids = ids[:, None] == np.arange(self.tensors[self.tokens].shape[-1])
        filled = {name: self.filled(name, role, block) for name, role in roles.items()}
        return {**self.fixed, self.tokens: self._shaped(self.tokens, ids), **filled}

    def filled(self, name: str, role: Role, block: TokenBlock) -> Array:
        """Returns the array for the input `name`, according to its role."""
        tensor, text, positions = self.tensors[name], block.text, np.arange(len(block.ids))
        is_text = (text.start <= positions) & (positions < text.stop)
        if values := role.mask_values:
            return self._shaped(name, np.where(is_text, *values))
        if role.kind == "positions":
            counted = np.where(is_text, block.offset + positions - text.start, 0)
            return self._shaped(name, counted + int(role.argument))
        if role.kind == "type-ids":
            types = np.zeros(len(positions))
            types[text.start : text.start + len(block.type_ids)] = block.type_ids
            return self._shaped(name, types)
        if role.is_scalar:
            value = len(text) if role.kind == "length" else text.stop - 1
            return np.full(tensor.shape, value, tensor.dtype)
        if math.prod(tensor.shape) == self.length:
            return self._shaped(name, np.zeros(len(positions)))
        return np.zeros(tensor.shape, tensor.dtype)

    def _shaped(self, name: str, rows: Array) -> Array:
        """Casts and reshapes one row per token to the input's type and rank."""
        tensor = self.tensors[name]
        shape = list(tensor.shape)
        if len(rows) != self.length:
            axis = self.time_axes[name] if name in self.time_axes else shape.index(self.length)
            shape[axis] = len(rows)
        return rows.astype(tensor.dtype).reshape(shape)


def strip_padding(output: Array, block: TokenBlock, like: Array | None = None) -> Array:
    """Returns an output without its entries for padded positions."""
    return np.asarray(output[unpadded_slices(output, block, like)])


def unpadded_slices(output: Array, block: TokenBlock, like: Array | None) -> tuple[slice, ...]:
    """The index of the text's entries in an output.

    `like` is the same output for the unpadded text. Without it, every axis that is as long as the
    block is taken to be a token axis.
    """
    if like is None:
        shape = [len(block.text) if size == len(block.ids) else size for size in output.shape]
    else:
        shape = list(like.shape if like.ndim == output.ndim else output.shape)
    pads_left = block.text.start > 0
    return tuple(
        slice(max(size - kept, 0), None) if pads_left else slice(kept)
        for size, kept in zip(output.shape, shape, strict=True)
    )
