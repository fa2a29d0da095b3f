"""Generates seeded texts on which tokenizer implementations tend to differ."""

import random
from collections.abc import Iterator, Sequence

# Half-open ranges of code points.
_SCRIPTS = (
    (0x00, 0x80),  # ASCII, with its controls
    (0x61, 0x7B),
    (0x80, 0x250),  # accented Latin
    (0x2B0, 0x370),  # modifiers and combining marks
    (0x370, 0x590),  # Greek, Cyrillic and Armenian
    (0x590, 0x900),  # Hebrew, Arabic and their neighbours
    (0x900, 0x1000),  # Indic scripts, Thai and Tibetan
    (0x1100, 0x1200),  # Hangul letters
    (0x1AB0, 0x2000),  # later marks, Vietnamese and polytonic Greek
    (0x2000, 0x2800),  # spaces, punctuation and symbols
    (0x3000, 0x3400),  # kana
    (0x4E00, 0xA000),  # Chinese
    (0xAC00, 0xD7A4),  # Hangul syllables
    (0xF8F0, 0x10000),  # compatibility forms
    (0x1D160, 0x1D800),  # music and mathematics
    (0x1F1E6, 0x1FB00),  # emoji
    (0x10000, 0x32400),
    (0xE000, 0x110000),
)
_SEPARATORS = (
    *("", "", " ", " ", " ", "  ", "\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000", "\u200d"),
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'", "'S", ".", ", ", "-", "7", "2024"),
    *("\u0301", "\u0323\u0302", "\u0302\u0323", "\u1161\u11a8", "\u0130", "\u03a3", "\ufe0f"),
)


def sample_texts(words: Sequence[str], added: Sequence[str], count: int) -> Iterator[str]:
    """Yield texts that mix a tokenizer's words and added tokens with unfamiliar scripts."""
    draw = random.Random(0)

    def foreign() -> str:
        script = draw.choice(_SCRIPTS)
        return "".join(chr(draw.randrange(*script)) for _ in range(draw.randint(1, 6)))

    def piece(familiar: bool) -> str:
        word = draw.choice(added if added and draw.random() < 0.15 else words)
        if familiar:  # A vocabulary with no unknown token needs some texts that it can encode.
            return word + draw.choice(("", " "))
        forms = (word, word.upper(), word[:-1], word * draw.randint(2, 30), foreign(), foreign())
        return draw.choice(forms) + draw.choice(_SEPARATORS)

    yield ""
    for index in range(1, count):
        text = "".join(piece(index % 4 == 0) for _ in range(draw.randint(1, 10)))
        yield text.lstrip("\ufeff")  # A bundle skips a byte-order mark, and the library reads it.
