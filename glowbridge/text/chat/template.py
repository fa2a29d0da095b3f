"""Finds a model's chat template, and runs it as transformers does: in Jinja's sandbox."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

import jinja2
from tokenizers import Tokenizer, models

from glowbridge.bundle.generation import Chat
from glowbridge.core.errors import UsageError
from glowbridge.core.reads import note_read
from glowbridge.text.tokenizer import Vocabulary
from glowbridge.text.tokenizer.configuration import read_config

Message = tuple[str, str]  # its role and its content
_MOST_LINES = 20_000_000  # that all runs of a template may execute, since it could loop for ever
_NO_CLOCK = "calls strftime_now for the date, and a bundle has no clock"
# This hides the function of transformers, and renders as nothing.
_WITHOUT_CLOCK = (
    f"{{% macro strftime_now(format) %}}{{{{ raise_exception({_NO_CLOCK!r}) }}}}{{% endmacro %}}\n"
)


class UnsupportedTemplateError(Exception):
    """Its message says what the template does that tables can't."""


def find_template(given: Path | None, vocabulary: Vocabulary) -> Chat | None:
    """Reads `--chat-template`, or else the tokenizer's template if it has one."""
    source, config, folder = _read(given) if given else None, vocabulary.config, vocabulary.folder
    is_in_folder = folder is not None and (
        (folder / "chat_template.jinja").is_file()
        or read_config(folder / "tokenizer_config.json").get("chat_template")
    )
    if source == "" or not (source or is_in_folder or config.get("chat_template")):
        return None
    if not can_run_templates():
        raise UnsupportedTemplateError("needs the package transformers, which is not installed")
    if folder is not None and (is_in_folder or (folder / "tokenizer_config.json").is_file()):
        config = _load_settings(folder)
    found = source or config.get("chat_template")
    if not isinstance(found := found.get("default") if isinstance(found, dict) else found, str):
        raise UnsupportedTemplateError("has no version that is called 'default'")
    tokens = config.get("special_tokens_map") or {}
    return Chat(template=found, tokens={k: v for k, v in tokens.items() if isinstance(v, str)})


def can_run_templates() -> bool:
    return find_spec("transformers") is not None


def _read(path: Path) -> str:
    note_read(path)
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"can't read --chat-template {path}: {error}") from error


def _load_settings(folder: Path) -> dict[str, Any]:
    """It asks transformers, since a tokenizer's class has defaults that its files leave out."""
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # Each class of tokenizer raises errors of its own.
        why = f"belongs to a tokenizer that transformers can't load ({error!s:.200})"
        raise UnsupportedTemplateError(why) from error
    return {"chat_template": loaded.chat_template, "special_tokens_map": loaded.special_tokens_map}


class Template:
    """Calls `apply_chat_template` with a generation prompt. `library` is needed only for ids."""

    def __init__(self, chat: Chat, library: Tokenizer | None = None) -> None:
        from transformers import PreTrainedTokenizerFast

        self._chat, self._lines = chat, 0
        self._tokenizer: Any = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=library or Tokenizer(models.WordLevel({"x": 0}, "x"))
        )
        self.last_error = ""  # why the template last rejected a conversation

    def render(self, messages: Sequence[Message]) -> str | None:
        """The conversation's text, or None if the template rejects it."""
        text: str | None = self._apply(messages, tokenize=False)
        return text

    def encode(self, messages: Sequence[Message]) -> list[int] | None:
        ids: list[int] | None = self._apply(messages, tokenize=True, return_dict=False)
        return ids

    def strings(self) -> list[str]:
        """The template's string literals, which are what it can look for in a message."""
        tokens = jinja2.Environment().lexer.tokenize(self._chat.template)
        found = {token.value for token in tokens if token.type == "string" and token.value}
        return sorted(found | set(self._chat.tokens.values()), key=lambda text: (len(text), text))

    def _apply(self, messages: Sequence[Message], **options: bool) -> Any:
        conversation = [{"role": role, "content": content} for role, content in messages]
        variables = {**self._chat.tokens, **options}
        tracer = sys.gettrace()
        sys.settrace(self._count_lines)
        try:
            return self._tokenizer.apply_chat_template(
                conversation,
                chat_template=_WITHOUT_CLOCK + self._chat.template,
                add_generation_prompt=True,
                **variables,
            )
        except UnsupportedTemplateError:
            raise
        except Exception as error:  # A template can raise anything.
            if str(error) == _NO_CLOCK:
                raise UnsupportedTemplateError(_NO_CLOCK) from error
            self.last_error = f"{error!s:.200}"
            return None
        finally:
            sys.settrace(tracer)

    def _count_lines(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        self._lines += 1
        if self._lines > _MOST_LINES:
            raise UnsupportedTemplateError("takes too long to run")
        return self._count_lines
