"""Compiles a tokenizer with its detokenizer, and calls the parts that have no C function."""

import ctypes
import random
from ctypes import c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path

from glowbridge.runtime import text as runtime
from glowbridge.text.codegen import render_tokenizer
from glowbridge.text.tokenizer import lower_tokenizer
from glowbridge.text.tokenizer.decoders import decode_tokens
from glowbridge.text.tokenizer.post_processor import template_of
from glowbridge.text.tokenizer.tables import Tables
from glowbridge.verify.text.tokenizer import texts_for

SIDES = (None, "left", "right")
_Receiver = ctypes.CFUNCTYPE(c_int, c_int32)
_Writer = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)


class _Span(ctypes.Structure):
    _fields_ = (("text", c_char_p), ("size", c_size_t), ("plain", c_bool))


def _spans(spans):
    encoded = [(text if text is None else text.encode(), plain) for text, plain in spans]
    return (_Span * len(spans))(*((data, len(data or b""), plain) for data, plain in encoded))


def sources_of(library):
    """A bundle's tokenizer, with its spellings and tokenizer_calls.cpp at the end of its file."""
    files = render_tokenizer("net", lower_tokenizer(library), template_of(library))
    spellings, spaced = decode_tokens(library, max(library.get_vocab().values()) + 1)
    tables = Tables()
    tables.strings("Spellings", spellings)
    lines = [
        "namespace glowbridge::text::net_bundle {",
        *tables.definitions,
        f"constexpr bool kSpaced = {int(spaced)};\n}}",
        Path(__file__).with_suffix(".cpp").read_text(),
    ]
    files["net.tokenizer.cpp"] += "\n".join(lines).encode()
    return runtime.Sources(files)


class Compiled(runtime.Tokenizer):
    def __init__(self, library):
        super().__init__(sources_of(library), "net")

    def decode(self, ids, starts_text=True):
        parts = []
        writer = _Writer(lambda _, text, size: parts.append(ctypes.string_at(text, size)) or 0)
        array = (c_int32 * len(ids))(*ids)
        assert self._library.test_decode(array, c_size_t(len(ids)), starts_text, writer) == 0
        return b"".join(parts).decode()

    def encode_spans(self, spans, starts_text=True):
        """The ids of (text, plain) spans."""
        status, ids = self._ids("test_spans", _spans(spans), c_size_t(len(spans)), starts_text)
        assert status == 0
        return ids

    def truncate(self, text, pair, most, side):
        """The status, the ids, and the number of tokens dropped."""
        texts, dropped = _spans([(text, False), (pair, False)]), c_size_t()
        arguments = texts, c_size_t(most), SIDES.index(side), ctypes.byref(dropped)
        return *self._ids("test_truncate", *arguments), dropped.value

    def _ids(self, function, *arguments):
        ids = []
        return self._library[function](*arguments, _Receiver(lambda i: ids.append(i) or 0)), ids


def first_decoding_difference(compiled, library, count):
    """Decodes the ids of sample texts, every other one cut short and with random ids mixed in."""
    draw, size = random.Random(0), library.get_vocab_size()
    for index, text in enumerate(texts_for(library, count)):
        ids = library.encode(text).ids
        if index % 2:
            ids = [i if draw.random() < 0.9 else draw.randrange(size) for i in ids]
            ids = ids[draw.randrange(3) :][: draw.randint(1, 100)]
        # The library's BPEDecoder panics if it gets no token.
        has_text = any(library.decode([i]) for i in ids)
        if has_text and compiled.decode(ids) != library.decode(ids):
            return f"{ids} give {compiled.decode(ids)!a}, and not {library.decode(ids)!a}"
    return None
