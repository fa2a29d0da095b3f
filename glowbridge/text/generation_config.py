"""Reads a Hugging Face generation config as a bundle's default settings and fixed rules."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from glowbridge.bundle.generation import (
    AS_CONFIGURED,
    OLD_DEFAULT_LENGTH,
    RANGES,
    Generation,
    Ids,
    Rules,
    Settings,
)
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.core.reads import note_read
from glowbridge.options import TextOptions
from glowbridge.text.reference_model import ReferenceModel
from glowbridge.text.tokenizer import Vocabulary
from glowbridge.text.tokenizer.configuration import read_config
from glowbridge.text.tokenizer.tables import Tables

_Length = Annotated[int, Field(ge=0, lt=AS_CONFIGURED)]
_Sequence = Annotated[Ids, Field(min_length=1)]
_REMEDY = "Pass a config without that, with --generation-config FILE"

# The settings that would change the text, each with its value that doesn't.
_UNSUPPORTED: dict[str, object] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_SAMPLING: dict[str, object] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "top_h": None,
    "typical_p": 1,
}
_KEYS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "beams": "num_beams"}


class _Config(BaseModel):
    """The keys that a bundle honours, with the defaults of transformers."""

    max_new_tokens: _Length | None = None
    max_length: _Length = 0
    min_new_tokens: _Length | None = None
    min_length: _Length = 0
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    do_sample: bool = False
    temperature: float = 1
    top_k: int = 50
    top_p: float = 1
    min_p: float = 0
    num_beams: int = 1
    length_penalty: float = 1
    early_stopping: Literal["never"] | bool = False
    renormalize_logits: bool = False
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: NonNegativeInt | Ids = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[_Sequence, ...] = ()
    sequence_bias: tuple[tuple[_Sequence, float], ...] | dict[_Sequence, float] = ()


def plan_generation(
    options: TextOptions, vocabulary: Vocabulary, model: ReferenceModel, stops: Sequence[int]
) -> Generation:
    """The bundle's settings and rules: the config's if there is one, and else the plain ones."""
    folders = filter(None, (model.folder, vocabulary.folder))
    found = _find_config(options.generation_config, model.config, folders)
    return read_generation(*found, vocabulary.size, stops) if found else Generation()


def _find_config(
    given: Path | None, module: Mapping[str, Any], folders: Iterable[Path]
) -> tuple[str, Mapping[str, Any]] | None:
    """The name and contents of the config that transformers would use, if there is one."""
    if given is not None:
        if not given.is_file():
            raise UsageError(f"--generation-config {given} is not a file")
        note_read(given)
        return str(given), read_config(given)
    if "generation_config" in module:
        return "the model's generation config", module["generation_config"]
    for folder in folders:
        if (path := folder / "generation_config.json").is_file():
            return str(path), read_config(path)
        if "model_type" in (config := read_config(path := folder / "config.json")):
            nested = (config.get(key) for key in ("decoder", "generator", "text_config"))
            return str(path), next((x for x in nested if isinstance(x, dict)), {}) | config
    return None


def read_generation(
    name: str, contents: Mapping[str, Any], vocabulary: int, stops: Sequence[int]
) -> Generation:
    """Converts a config. Raises `ModelError` for a setting that is wrong or can't be honoured."""

    def refuse(key: str, why: str) -> ModelError:
        return ModelError(f"{name} sets {key} to {contents[key]!r:.80}, {why}. {_REMEDY}")

    try:
        config = _Config.model_validate({k: v for k, v in contents.items() if v is not None})
    except ValidationError as error:
        raise refuse(str(error.errors()[0]["loc"][0]), "which is not valid") from error
    for key, neutral in _UNSUPPORTED.items():
        if contents.get(key) not in (None, neutral):
            raise refuse(key, "which would change the text and is not supported")
    for key, neutral in _UNSUPPORTED_SAMPLING.items() if config.do_sample else ():
        if contents.get(key) not in (None, neutral):
            raise refuse(key, "which is not supported together with do_sample")
    rules = _rules(config, vocabulary, stops, refuse)
    settings = _settings(config, rules)
    for field, (low, high) in RANGES.items():
        value = getattr(settings, field)
        if not low <= value <= high and (field, value) != ("min_tokens", AS_CONFIGURED):
            raise refuse(_KEYS.get(field, field), f"which is not from {low} to {high}")
    reply = AS_CONFIGURED if config.max_new_tokens is None else config.max_new_tokens
    return Generation(settings=settings, rules=rules, max_reply_tokens=reply)


def _settings(config: _Config, rules: Rules) -> Settings:
    most = AS_CONFIGURED if rules.max_length else Settings().max_tokens
    sampling = ("temperature", "top_k", "top_p", "min_p") if config.do_sample else ()
    return Settings(
        max_tokens=most if config.max_new_tokens is None else config.max_new_tokens,
        min_tokens=AS_CONFIGURED if rules.min_length else config.min_new_tokens or 0,
        repetition_penalty=config.repetition_penalty,
        no_repeat_ngram_size=config.no_repeat_ngram_size,
        beams=config.num_beams,
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
        refill_beams=True,
        **{key: getattr(config, key) for key in sampling},
    )


def _rules(
    config: _Config,
    vocabulary: int,
    stops: Sequence[int],
    refuse: Callable[[str, str], ModelError],
) -> Rules:
    def forced(key: str) -> Ids:
        value = getattr(config, key)
        ids = () if value is None else (value,) if isinstance(value, int) else value
        if max(ids, default=0) >= vocabulary:
            raise refuse(key, "which is not a token of the vocabulary")
        return ids

    def known(ids: Iterable[int]) -> Ids:
        """An id outside the vocabulary is never generated, so it needs no rule."""
        return tuple(index for index in ids if 0 <= index < vocabulary)

    biases = {ids: bias for ids, bias in dict(config.sequence_bias).items() if known(ids) == ids}
    if not all(bias < math.inf for bias in biases.values()):
        raise refuse("sequence_bias", "which is not valid")
    # transformers lets the text end even if an end token is among the bad words.
    banned = [ids for ids in config.bad_words_ids if ids not in [(stop,) for stop in stops]]
    banned += [ids for ids, bias in biases.items() if bias == -math.inf]
    has_max_length = config.max_new_tokens is None and config.max_length != OLD_DEFAULT_LENGTH
    return Rules(
        min_length=config.min_length if config.min_new_tokens is None else 0,
        max_length=config.max_length if has_max_length else 0,
        forced_first=forced("forced_bos_token_id"),
        forced_last=forced("forced_eos_token_id"),
        suppressed=known(config.suppress_tokens),
        suppressed_first=known(config.begin_suppress_tokens),
        banned_sequences=tuple(ids for ids in banned if known(ids) == ids),
        biased_sequences=tuple(item for item in biases.items() if item[1] > -math.inf),
        renormalizes=config.renormalize_logits,
    )


def define_rules(rules: Rules, stops: Sequence[int], tables: Tables) -> dict[str, str]:
    """Adds the rules' arrays to `tables`, and returns the fields of the C++ struct `Rules`."""

    def ids(name: str, numbers: Sequence[int]) -> str:
        array = tables.array(name, "int32_t", numbers) if numbers else "nullptr"
        return f"{{{array}, {len(numbers)}}}"

    biases = [*rules.biased_sequences, *((tokens, -math.inf) for tokens in rules.banned_sequences)]
    packed = [
        number
        for tokens, bias in biases
        for number in (len(tokens) - 1, *tokens, int(np.float32(bias).view(np.int32)))
    ]
    return {
        "end_tokens": ids("EndTokens", stops),
        "min_length": str(rules.min_length),
        "max_length": str(rules.max_length),
        "forced_first": ids("ForcedFirst", rules.forced_first),
        "forced_last": ids("ForcedLast", rules.forced_last),
        "suppressed": ids("Suppressed", rules.suppressed),
        "suppressed_first": ids("SuppressedFirst", rules.suppressed_first),
        "biases": ids("Biases", packed),
        "biases_read_history": str(any(len(tokens) > 1 for tokens, _ in biases)).lower(),
        "renormalizes": str(rules.renormalizes).lower(),
    }


def describe_generation(generation: Generation) -> Iterator[str]:
    """Yields a phrase for each default and rule that comes from the config."""
    plain = Settings(early_stopping=generation.settings.early_stopping, refill_beams=True)
    for field, value in generation.settings:
        if value not in (getattr(plain, field), AS_CONFIGURED) and field != "refill_beams":
            yield f"--{field.replace('_', '-')} {value:g}"
    for field, value in generation.rules:
        if value:
            yield f"{field} {value}" if type(value) is int else _RULE_PHRASES[field]


_RULE_PHRASES = {
    "forced_first": "a forced first token",
    "forced_last": "a forced last token",
    "suppressed": "suppressed tokens",
    "suppressed_first": "tokens that can't come first",
    "banned_sequences": "bad words",
    "biased_sequences": "biased words",
    "renormalizes": "renormalized scores",
}
