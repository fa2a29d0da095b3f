"""Trains small tokenizers with the `tokenizers` library, and compiles them for comparison."""

from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from glowbridge.runtime import text as runtime
from glowbridge.text.codegen import render_tokenizer
from glowbridge.text.tokenizer import lower_tokenizer
from glowbridge.text.tokenizer.post_processor import template_of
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


KINDS = [bert, gpt2, roberta, character_bpe, word_level]


def sources_of(library):
    return runtime.Sources(render_tokenizer("net", lower_tokenizer(library), template_of(library)))


@cache
def compiled(kind):
    """The library's tokenizer and the C++ one."""
    library = kind()
    return library, runtime.Tokenizer(sources_of(library), "net")
