"""Decides what a text bundle does, and gathers its files."""

from collections.abc import Iterator
from contextlib import contextmanager

from glowbridge.bundle.manifest import Manifest, Text
from glowbridge.bundle.text import tokenizer_file
from glowbridge.errors import BlockedError, Blocker, ModelError, UsageError
from glowbridge.network import Network
from glowbridge.options import TextOptions
from glowbridge.text.joining import join, read_encoder
from glowbridge.text.roles import FILLINGS, Roles, find_roles
from glowbridge.text.sources import render_loader, render_tokenizer
from glowbridge.text.tokenizer import read_vocabulary, translate
from glowbridge.text.tokenizer.framing import Frame, frame_of, framed
from glowbridge.text.tokenizer.parts import UnsupportedError
from glowbridge.text.tokenizer.spellings import spell_tokens
from glowbridge.text.tokenizer.tables import Tables

_STARTS = ("<s>", "<sos>", "<bos>", "<start>", "[sos]", "[bos]", "[start]")
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<end>", "[eos]", "[end]")
_PADS = ("<pad>", "[pad]")


class TextBuilder:
    """Reads the tokenizer at once, so that a fault in it shows before the model is compiled."""

    def __init__(self, options: TextOptions) -> None:
        self._vocabulary = read_vocabulary(options.tokenizer)
        self._start = self._id_of("--start-token", options.start_token)
        self._end = self._id_of("--end-token", options.end_token)
        self._encoder = None if options.encoder is None else read_encoder(options.encoder)
        with self._naming_the_file():
            self._translation = translate(self._vocabulary.library)
            self._frame = frame_of(self._vocabulary.library)

    def extend(self, manifest: Manifest, network: Network) -> tuple[Manifest, dict[str, bytes]]:
        """The manifest with its `text`, and the files that the bundle gains."""
        vocabulary, library, encoder = self._vocabulary, self._vocabulary.library, self._encoder
        joined = join(encoder.manifest, manifest) if encoder else []
        roles = find_roles(manifest, network, vocabulary, {tensor.name for _, tensor in joined})
        frame = self._frame.extended(self._start, None if roles.scores else self._end)
        stop = vocabulary.find(*_ENDS) if self._end is None else self._end
        text = Text(
            vocabulary=vocabulary.size,
            tokens=roles.tokens.name,
            length=None if roles.streams else roles.length,
            generates=roles.scores is not None,
            stop_token=stop if roles.scores else None,
            encoder=encoder.manifest.name if encoder else None,
        )
        with self._naming_the_file():
            if not roles.streams:
                self._check_truncation(roles, frame)
            spellings, spaced = spell_tokens(library, text.vocabulary) if roles.scores else ([], 0)
        tables = Tables()
        tables.strings("Spellings", spellings)
        notices = [*manifest.notices, *self._notices(text, roles)]
        notices += [f"the encoder's {a.name!r} fills the input {b.name!r}." for a, b in joined]
        # So that --max-flash sees them.
        code = (manifest.memory.code or 0) + self._translation.tables.size + tables.size
        code += encoder.manifest.memory.flash if encoder else 0
        memory = manifest.memory.model_copy(update={"code": code})
        update = {"text": text, "notices": tuple(notices), "memory": memory}
        manifest, padding = manifest.model_copy(update=update), library.padding or {}
        loader = render_loader(
            manifest,
            spellings=tables.definitions,
            roles=roles,
            frame=frame,
            spaced=spaced,
            pad=self._pad(),
            pads_left=padding.get("direction") == "left",
            encoder=encoder.manifest if encoder else None,
            joined=joined,
            first_token=self._first_token(roles) if encoder else None,
        )
        return manifest, {
            **(encoder.files if encoder else {}),
            **loader,
            **render_tokenizer(manifest.name, self._translation, frame),
            tokenizer_file(manifest.name): framed(library, frame).to_str().encode(),
        }

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            raise ModelError(
                f"the tokenizer {self._vocabulary.path} uses {error}, which is not supported; "
                "compile without --tokenizer, and give the bundle token ids"
            ) from error

    def _id_of(self, flag: str, token: str | None) -> int | None:
        if token is None:
            return None
        ids: dict[str, int] = self._vocabulary.library.get_vocab()
        if token not in ids:
            raise UsageError(f"{flag} {token!r} is not a token of {self._vocabulary.path}")
        return ids[token]

    def _first_token(self, roles: Roles) -> int:
        """What a decoder reads first."""
        if roles.scores is None:
            cause = "it needs state, and an output with a score for each token"
            raise BlockedError([Blocker("the decoder", cause, "Export one step of it")])
        found = (self._start, *self._frame.opening, self._vocabulary.find(*_STARTS))
        first = next((token for token in found if token is not None), None)
        if first is None:
            raise UsageError("the decoder needs a token to start from; pass --start-token TOKEN")
        return first

    def _check_truncation(self, roles: Roles, frame: Frame) -> None:
        if (self._vocabulary.library.truncation or {}).get("direction") == "left":
            raise UnsupportedError("truncation from the left")
        if roles.length <= len(frame.opening) + len(frame.closing):
            cause = f"a length of {roles.length} leaves no room beside the special tokens"
            remedy = f"Pass a longer one, such as --shape {roles.tokens.name}=1x128"
            raise BlockedError([Blocker(f"input {roles.tokens.name!r}", cause, remedy)])

    def _notices(self, text: Text, roles: Roles) -> Iterator[str]:
        use = "translates" if text.encoder else "generates" if text.generates else "reads"
        yield f"the bundle {use} text, with a vocabulary of {text.vocabulary:,} tokens."
        if text.stop_token is not None:
            token = self._vocabulary.library.id_to_token(text.stop_token)
            yield f"generation stops at the token {token!r}; --end-token names another."
        for tensor, kind in roles.companions:
            yield f"going by its name, the input {tensor.name!r} gets {FILLINGS[kind]}."
        if text.length is not None:
            yield f"each text is padded or cut to {text.length} tokens."
            if not any(kind in ("mask", "padding", "length") for _, kind in roles.companions):
                pad = self._vocabulary.library.id_to_token(self._pad())
                yield f"the model takes no mask or length, so padding with {pad!r} may affect it."

    def _pad(self) -> int:
        padding = self._vocabulary.library.padding or {}
        return int(padding.get("pad_id", self._vocabulary.find(*_PADS) or 0))
