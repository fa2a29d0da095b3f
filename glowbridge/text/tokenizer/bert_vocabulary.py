"""Builds BERT's tokenizer from its `vocab.txt` and the configuration files beside it.

The rules are those of `BertTokenizer` in transformers, which doesn't have to be installed.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from glowbridge.text.tokenizer.configuration import read_config
from glowbridge.text.tokenizer.plain_vocabulary import AmbiguousError

# These model types have BERT's tokenizer, under a class named like `DistilBertTokenizer`.
_FAMILY = {
    *("bert", "convbert", "distilbert", "electra", "ernie", "layoutlm", "lxmert"),
    *("megatron-bert", "mobilebert", "nomic_bert", "squeezebert"),
}
_SPECIAL = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
_MATCHING_RULES = ("single_word", "lstrip", "rstrip", "normalized", "special")


def is_bert_vocabulary(path: Path) -> bool:
    """Whether this is a `vocab.txt` for which the files beside it name BERT's tokenizer."""
    if path.name != "vocab.txt":
        return False
    own, model = (read_config(path.with_name(f"{x}config.json")) for x in ("tokenizer_", ""))
    if named := own.get("tokenizer_class") or model.get("tokenizer_class"):
        return str(named).removesuffix("Fast").removesuffix("Tokenizer").lower() in _FAMILY
    if "model_type" in model:
        return str(model["model_type"]) in _FAMILY
    return "do_lower_case" in own or path.with_name("bert_config.json").is_file()


def bert_tokenizer(text: str, folder: Path) -> Tokenizer:
    """Returns the tokenizer for the contents of the `vocab.txt` in `folder`."""
    # Published vocabularies have repeated and blank lines. Each still takes up an id.
    ids = {line.rstrip(): index for index, line in enumerate(text.split("\n")) if line.strip()}
    settings = {
        **read_config(folder / "special_tokens_map.json"),
        **read_config(folder / "tokenizer_config.json"),
    }
    if settings.get("do_basic_tokenize") is False or settings.get("never_split"):
        raise AmbiguousError(
            "its configuration sets do_basic_tokenize or never_split, which only some versions "
            "of transformers follow; give the tokenizer.json"
        )
    special = {key: _content(settings.get(key) or usual) for key, usual in _SPECIAL.items()}
    unknown, start, end = (special[f"{role}_token"] for role in ("unk", "cls", "sep"))
    for token in (unknown, start, end):
        if token not in ids:
            raise ValueError(f"its configuration is BERT's, but no line is {token!r:.60}")
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=_switch(settings, "tokenize_chinese_chars") is not False,
        strip_accents=_switch(settings, "strip_accents"),
        lowercase=_is_lower_cased(settings, ids),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((end, ids[end]), (start, ids[start]))
    tokenizer.decoder = decoders.WordPiece()
    more = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    whole = [*special.values(), *map(_content, more if isinstance(more, list) else [])]
    tokenizer.add_special_tokens([token for token in whole if token in ids])
    _add_tokens(tokenizer, settings, folder, whole)
    return tokenizer


def _content(token: object) -> str:
    """A token's text. Configurations give either that, or a record with its matching rules."""
    return str(token.get("content") if isinstance(token, dict) else token)


def _switch(settings: Mapping[str, Any], key: str) -> bool | None:
    value = settings.get(key)
    if value is not None and not isinstance(value, bool):
        raise AmbiguousError(f"set {key} in tokenizer_config.json to true or false, not {value!r}")
    return value


def _is_lower_cased(settings: Mapping[str, Any], ids: Mapping[str, int]) -> bool:
    """Whether texts are lower-cased. That is the default, but it would ruin a cased model."""
    if (stated := _switch(settings, "do_lower_case")) is not None:
        return stated
    cased = [token for token in ids if token.isalpha() and token != token.lower()]
    if len(cased) > len(ids) / 100:
        raise AmbiguousError(
            f"it has capitals, as in {cased[-1]!r:.60}, and nothing says whether texts keep "
            'theirs; put {"do_lower_case": false}, or true, in tokenizer_config.json beside it'
        )
    return True


def _add_tokens(
    tokenizer: Tokenizer, settings: Mapping[str, Any], folder: Path, special: list[str]
) -> None:
    """Adds the tokens that fine-tuning added, and checks that each gets its recorded id."""
    records = settings.get("added_tokens_decoder") or {
        index: {"content": token, "special": token in special}
        for token, index in read_config(folder / "added_tokens.json").items()
    }
    if not isinstance(records, dict) or not all(isinstance(x, dict) for x in records.values()):
        raise ValueError("added_tokens_decoder in tokenizer_config.json is not a map of tokens")
    for index in sorted(records, key=lambda index: int(str(index))):
        record = records[index]
        token = _content(record)
        rules = {key: bool(record[key]) for key in _MATCHING_RULES if key in record}
        tokenizer.add_tokens([AddedToken(token, **rules)])
        if tokenizer.token_to_id(token) != int(index):
            raise AmbiguousError(
                f"its configuration gives {token!r:.60} the id {index}, but the vocabulary gives "
                f"it {tokenizer.token_to_id(token)}; use the files that were saved together"
            )
