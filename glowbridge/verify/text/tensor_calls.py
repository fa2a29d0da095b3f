"""Runs a text bundle on token ids through its tensor interface, bypassing its C++ text loader.

The tensors are filled in NumPy as the manifest describes. The text checks compare the loader's
results with these.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from tokenizers import Encoding, Tokenizer

from glowbridge.bundle.file_names import tokenizer_file
from glowbridge.bundle.folder import read_file
from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.runtime import Bundle
from glowbridge.text.feeder import Feeder, TokenBlock


class TensorCalls:
    def __init__(self, bundle: Bundle, loaded: LoadedModel) -> None:
        manifest = bundle.manifest
        assert manifest.text is not None
        self.bundle, self.text, self.axes = bundle, manifest.text, loaded.network.stream_axes
        self.roles = {k: role for k, role in self.text.roles.items() if role.kind != "encoder"}
        tensors = {tensor.name: tensor for tensor in manifest.inputs}
        self.feeder = Feeder(tensors, self.text.tokens, self.text.one_hot, self.axes)

    def read(self, file: str) -> bytes:
        return read_file(self.bundle.path, self.bundle.manifest, file)

    def library(self, name: str) -> Tokenizer:
        """The `tokenizers` library's version of the tokenizer of the bundle, or of its encoder."""
        return Tokenizer.from_buffer(self.read(tokenizer_file(name)))

    def encode(self, text: str, pair: str | None = None) -> Encoding:
        """The library's tokens for what the model reads: with its prompt, and cut as it is cut."""
        return self._truncating.encode(self.text.prompt + text, pair)

    @cached_property
    def _truncating(self) -> Tokenizer:
        library = self.library(self.bundle.manifest.name)
        if self.text.truncation and self.text.length:
            library.enable_truncation(self.text.length, direction=self.text.truncation)
        return library

    def block_of(self, encoding: Encoding) -> TokenBlock:
        """The one call's block for a pair of texts."""
        return replace(self.blocks(encoding.ids)[0], type_ids=tuple(encoding.type_ids))

    def blocks(self, ids: Sequence[int]) -> list[TokenBlock]:
        """Pad the ids, or split them, into one block for each call."""
        length, padding = self.feeder.length, self.text.padding
        if padding:
            return [TokenBlock.padded(ids, [padding.token] * (length - len(ids)), padding.side)]
        return [TokenBlock.of(ids[at : at + length], at) for at in range(0, len(ids), length)]

    def inputs(self, block: TokenBlock) -> dict[str, Array]:
        return self.feeder.inputs(block, self.roles)

    def full_inputs(self, block: TokenBlock) -> dict[str, Array]:
        """The inputs filled up to the compiled length. A stream's outputs ignore later tokens."""
        if self.text.shortest is not None:
            return self.inputs(block)
        filler = (0,) * (self.feeder.length - len(block.ids))
        return self.inputs(TokenBlock((*block.ids, *filler), block.text, block.offset))

    def steps(self, ids: Sequence[int]) -> list[dict[str, Array]]:
        """The inputs of each step. A decoder takes as many earlier tokens as it can."""
        if earlier := self.text.earlier_tokens:
            tensor = self.feeder.tensors[earlier]
            rows, size = np.array([ids], tensor.dtype), tensor.shape[1] + 1
            blocks = (rows[:, at : at + size] for at in range(0, len(ids), size))
            return [{earlier: x[:, :-1], self.text.tokens: x[:, -1:]} for x in blocks]
        return [*map(self.full_inputs, self.blocks(ids))]

    def results(self, ids: Sequence[int]) -> set[str]:
        """The names of the outputs that hold a valid result for these tokens."""
        manifest = self.bundle.manifest
        caches = {state.output for state in manifest.states if state.capacity}
        names = {tensor.name for tensor in manifest.outputs} - caches
        # Without short steps, a generator's state runs past the end of the text.
        runs_past = len(self.blocks(ids)[-1].ids) < self.feeder.length and not manifest.steps
        return names & self.axes.keys() if runs_past and self.text.shortest is None else names

    def run(self, ids: Sequence[int], given: Arrays) -> Arrays:
        """Run all the blocks, and return the last one's results.

        `given` holds an encoder's tensors.
        """
        manifest = self.bundle.manifest
        carried = {state.input for state in manifest.states}
        blocks = self.blocks(ids)
        self.bundle.reset()
        for inputs in map(self.inputs, blocks) if manifest.steps else self.steps(ids):
            outputs = self.bundle.step({**given, **inputs})
            given = {name: array for name, array in given.items() if name not in carried}
        axes = {} if self.text.padding else self.axes
        return {
            name: outputs[name].take(blocks[-1].text, axes[name]) if name in axes else outputs[name]
            for name in sorted(self.results(ids))
        }
