"""Trains small tokenizers with the `tokenizers` library, and compiles them for comparison."""

import json
import unicodedata
from functools import cache

import numpy as np
from support.tokenizer_calls import Compiled
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from glowbridge.verify.text.samples import sample_texts

SENTENCES = [
    "The naïve café isn't open; we'll come back at 10:30, and they've agreed.",
    'She said "a\\b */ c" twice,\nthen left.  Größe, 東京 and 한국어 😀 remained.',
]


def _trained(model, trainer, **parts):
    library = Tokenizer(model)
    for name, part in parts.items():
        setattr(library, name, part)
    words = " ".join(SENTENCES).split()
    library.train_from_iterator([*SENTENCES * 9, *sample_texts(words, [], 1500)], trainer)
    return library


@cache
def bert():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    library = _trained(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(vocab_size=9000, special_tokens=special, show_progress=False),
        normalizer=norm.BertNormalizer(),
        pre_tokenizer=pre.BertPreTokenizer(),
        post_processor=processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
        decoder=decoders.WordPiece(),
    )
    library.add_tokens(["Café Noir", "café"])
    return library


@cache
def gpt2():
    alphabet = pre.ByteLevel.alphabet()
    library = _trained(
        models.BPE(),
        trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False),
        pre_tokenizer=pre.ByteLevel(add_prefix_space=False),
        decoder=decoders.ByteLevel(),
    )
    library.add_special_tokens(["<|endoftext|>"])
    return library


def roberta():
    library = Tokenizer.from_str(gpt2().to_str())
    library.normalizer = norm.NFC()
    library.pre_tokenizer = pre.ByteLevel(add_prefix_space=True)
    library.add_special_tokens(["<s>", "</s>", AddedToken("<mask>", lstrip=True)])
    library.add_tokens([AddedToken("<eat>", rstrip=True, normalized=False), "  ", "<s>x"])
    ends = [(token, library.token_to_id(token)) for token in ("</s>", "<s>")]
    library.post_processor = processors.RobertaProcessing(*ends)
    return library


def character_bpe():
    return _trained(
        models.BPE(unk_token="<unk>", fuse_unk=True, ignore_merges=True),
        trainers.BpeTrainer(vocab_size=4000, limit_alphabet=3000, special_tokens=["<unk>"]),
        normalizer=norm.Sequence([norm.Nmt(), norm.NFKC(), norm.Lowercase()]),
        pre_tokenizer=pre.Split(Regex(r"\s"), "removed"),
    )


def word_level():
    return _trained(
        models.WordLevel(unk_token="<unk>"),
        trainers.WordLevelTrainer(special_tokens=["<unk>"], show_progress=False),
        normalizer=norm.Sequence([norm.NFKD(), norm.Lowercase(), norm.StripAccents()]),
        pre_tokenizer=pre.Sequence([pre.Whitespace(), pre.Digits(individual_digits=True)]),
    )


# The split patterns of well-known tokenizers.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = (
    rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")
GPT4 = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CLIP = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def precompiled(rules):
    """SentencePiece's normalizer for these rules, in a trie with a block of units for each node."""
    prefixes = {key.encode()[:size] for key in rules for size in range(len(key.encode()) + 1)}
    bases = {prefix: 256 * number for number, prefix in enumerate(sorted(prefixes), start=1)}
    units, results = np.zeros(256 * (len(bases) + 1), "<u4"), b""
    for prefix, base in bases.items():
        place = bases[prefix[:-1]] ^ prefix[-1] if prefix else 0
        result = rules.get(prefix.decode(errors="replace"))
        units[place] = (place ^ base) << 10 | (result is not None) << 8 | place % 256
        if result is not None:
            units[base], results = 1 << 31 | len(results), results + result.encode() + b"\0"
    return norm.Precompiled(units.nbytes.to_bytes(4, "little") + units.tobytes() + results)


def _edited(library, edit):
    description = json.loads(library.to_str())
    edit(description["model"])
    return Tokenizer.from_str(json.dumps(description))


def _unigram():
    """Its scores are multiples of 0.1, so that many splits tie, or nearly so."""
    counts = _trained(
        models.BPE(),
        trainers.BpeTrainer(vocab_size=900, limit_alphabet=400, show_progress=False),
        pre_tokenizer=pre.Metaspace(),
    )
    pieces = [(piece, -(sum(map(ord, piece)) % 7 + 3) / 10) for piece in sorted(counts.get_vocab())]
    return [("<unk>", 0.0), ("</s>", 0.0), *pieces]


@cache
def t5():
    points = (*range(0xA0, 0x180), *range(0x2000, 0x2130), 0x340, 0x958, 0xFDFA, 0xFF21)
    rules = {chr(point): unicodedata.normalize("NFKC", chr(point)) for point in points}
    rules = {key: result for key, result in rules.items() if key != result}
    rules |= {chr(point): "" for point in range(1, 9)} | dict.fromkeys("\t\n\r\u200d", " ")
    rules |= {"e\u0301": "é", "a\u0323": "ạ", "a\u0323\u0302": "ậ", "\uff21\u0301": "Á"}
    library = Tokenizer(models.Unigram(_unigram(), 0))
    library.normalizer = norm.Sequence([precompiled(rules), norm.Replace(Regex(" {2,}"), " ")])
    library.pre_tokenizer, library.decoder = pre.Metaspace(), decoders.Metaspace()
    library.add_special_tokens(["<unk>", "</s>", AddedToken("<mask>", lstrip=True)])
    library.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A </s> $B:1 </s>:1", [("</s>", 1)]
    )
    return library


def unigram_with_bytes():
    pieces = _unigram() + [(token, 0.0) for token in BYTE_TOKENS if token != "<0xF0>"]
    library = Tokenizer(models.Unigram(pieces, 0, byte_fallback=True))
    library.normalizer = norm.Sequence([norm.Strip(), norm.Replace("''", '"'), norm.NFKC()])
    library.pre_tokenizer = pre.Metaspace(prepend_scheme="never")
    steps = [decoders.Metaspace(prepend_scheme="never"), decoders.ByteFallback()]
    library.decoder = decoders.Sequence(steps)
    return library


@cache
def llama2():
    def with_bytes(model):
        tokens = [token for token in BYTE_TOKENS if token != "<0xF0>"]
        model["vocab"] |= {token: len(model["vocab"]) + i for i, token in enumerate(tokens)}

    trainer = trainers.BpeTrainer(
        vocab_size=700, limit_alphabet=300, special_tokens=["<unk>", "<s>"], show_progress=False
    )
    model = models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    library = _edited(_trained(model, trainer, pre_tokenizer=pre.Metaspace()), with_bytes)
    library.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    library.pre_tokenizer = None
    library.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)]
    )
    library.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return library


def mistral():
    library = Tokenizer.from_str(llama2().to_str())
    library.normalizer = None
    library.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    return library


def _byte_level(pattern, **options):
    alphabet = pre.ByteLevel.alphabet()
    splitters = [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(False, use_regex=False)]
    library = _trained(
        models.BPE(**options),
        trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False),
        pre_tokenizer=pre.Sequence(splitters),
        post_processor=processors.ByteLevel(),
        decoder=decoders.ByteLevel(),
    )
    library.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return library


def llama3():
    # Without its last merges, some words are found only because it ignores merges.
    library = _byte_level(LLAMA3, ignore_merges=True)
    return _edited(library, lambda model: model.update(merges=model["merges"][:-300]))


def qwen():
    library = _byte_level(QWEN)
    library.normalizer = norm.NFC()
    return library


def gpt4():
    return _byte_level(GPT4)


def o200k():
    return _byte_level(O200K)


def marked_bpe():
    marks = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    return _trained(
        models.BPE(unk_token="<unk>", **marks),
        trainers.BpeTrainer(
            vocab_size=3000,
            limit_alphabet=500,
            special_tokens=["<unk>"],
            show_progress=False,
            **marks,
        ),
        normalizer=norm.Sequence([norm.NFC(), norm.Replace(Regex(r"\s+"), " "), norm.Lowercase()]),
        pre_tokenizer=pre.Split(Regex(CLIP), "removed", invert=True),
        decoder=decoders.BPEDecoder(),
    )


QUICK_KINDS = [bert, gpt2, roberta, character_bpe, word_level, t5, mistral, llama3]
KINDS = [*QUICK_KINDS, unigram_with_bytes, llama2, qwen, gpt4, o200k, marked_bpe]


@cache
def compiled(kind):
    """The library's tokenizer and the C++ one."""
    library = kind()
    return library, Compiled(library)
