"""The `generate` command, which streams a text bundle's output to stdout."""

import json
import sys
from typing import Annotated, Any

from typer import Context, Option

import glowbridge
from glowbridge.cli import flags
from glowbridge.cli.terminal import print_warning, reporting_errors
from glowbridge.core.errors import UsageError

_LIMITS, _SAMPLING, _SEARCH, _INSTEAD = "Length and repeats", "Sampling", "Beam search", "Tokens"
_CHAT = "Chat models"


def _flag(metavar: str, description: str, panel: str) -> Any:
    return Option(metavar=metavar, help=description, rich_help_panel=panel)


def generate(
    context: Context,
    folder: flags.BundlePath,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="The text to answer, continue or translate.")
    ] = None,
    *,
    system: Annotated[str | None, _flag("TEXT", "Start with this system message.", _CHAT)] = None,
    raw: Annotated[
        bool, Option("--raw", help="Only continue the text.", rich_help_panel=_CHAT)
    ] = False,
    max_tokens: Annotated[int | None, _flag("N", "Stop after N new tokens.", _LIMITS)] = None,
    min_tokens: Annotated[int | None, _flag("N", "Don't end before N.", _LIMITS)] = None,
    ignore_end: Annotated[
        bool, Option("--ignore-end", help="Go on past end tokens.", rich_help_panel=_LIMITS)
    ] = False,
    ban: Annotated[list[str] | None, _flag("IDS", "Never give these tokens.", _LIMITS)] = None,
    repetition_penalty: Annotated[
        float | None, _flag("X", "Above 1, avoid earlier tokens.", _LIMITS)
    ] = None,
    no_repeat_ngram_size: Annotated[
        int | None, _flag("N", "Never repeat N tokens in a row.", _LIMITS)
    ] = None,
    temperature: Annotated[float | None, _flag("T", "Sample, if above 0.", _SAMPLING)] = None,
    top_k: Annotated[int | None, _flag("K", "Sample the K likeliest.", _SAMPLING)] = None,
    top_p: Annotated[
        float | None, _flag("P", "Sample the likeliest that sum to P.", _SAMPLING)
    ] = None,
    min_p: Annotated[
        float | None, _flag("P", "Sample those P times as likely as the best.", _SAMPLING)
    ] = None,
    seed: Annotated[int | None, _flag("N", "0 by default.", _SAMPLING)] = None,
    beams: Annotated[int | None, _flag("N", "Keep N sequences.", _SEARCH)] = None,
    length_penalty: Annotated[float | None, _flag("X", "Higher favours longer.", _SEARCH)] = None,
    early_stopping: Annotated[
        str | None, _flag("true|false|never", "How soon the search ends.", _SEARCH)
    ] = None,
    refill_beams: Annotated[
        str | None, _flag("true|false", "Replace each sequence that ends.", _SEARCH)
    ] = None,
    next_count: Annotated[
        int | None,
        Option("--next", metavar="N", help="List the N likeliest next.", rich_help_panel=_INSTEAD),
    ] = None,
    decode: Annotated[str | None, _flag("IDS", "Print the text of these ids.", _INSTEAD)] = None,
    threads: flags.Threads = 1,
) -> None:
    """Run a text bundle on a prompt, and print the new text. A chat model answers it.

    The defaults follow the model's generation config. Without one, it is greedy for 64 tokens.
    """
    from glowbridge.runtime.text import SETTING_NAMES

    output = sys.stdout

    def write(text: str) -> None:
        output.buffer.write(text.encode())
        output.flush()

    with reporting_errors():
        if (prompt is None) == (decode is None):
            raise UsageError("pass either --prompt TEXT, or --decode IDS")
        banned = _ids("--ban", ",".join(ban or ()))
        options = {name: value for name, value in context.params.items() if name in SETTING_NAMES}
        bundle = glowbridge.load(folder, threads=threads)
        text = bundle.manifest.text
        is_raw = raw or next_count is not None or prompt is None
        chat = text.generation.chat if text and text.generation and not is_raw else None
        if system is not None and is_raw:
            raise UsageError(
                "--system is for a chat, so it can't go with --raw, --next or --decode"
            )
        if prompt is None:
            write(bundle.decode(_ids("--decode", decode or "")))
        elif next_count is not None:
            for token in bundle.next_tokens(prompt, next_count, banned_tokens=banned):
                quoted = json.dumps(token.text, ensure_ascii=False)
                write(f"{token.id}\t{token.probability:g}\t{quoted}\n")
            return
        elif system is not None or (chat and not chat.refusal):
            turns = {"system": system, "user": prompt.removeprefix("\ufeff")}
            messages = [{"role": role, "content": x} for role, x in turns.items() if x is not None]
            bundle._chat(messages, write, banned_tokens=banned, **options)
        else:
            if chat:
                print_warning(f"the text is only continued, since {chat.refusal}")
            bundle._generate(prompt, write, banned_tokens=banned, **options)
    if output.isatty():
        write("\n")


def _ids(flag: str, given: str) -> list[int]:
    try:
        return [int(word) for word in given.replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"{flag} takes token ids such as 13,198, not {given!r:.60}") from None
