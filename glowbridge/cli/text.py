"""The `generate` command, which streams a text bundle's output to stdout."""

import sys
from typing import Annotated

from typer import Option

import glowbridge
from glowbridge.cli import flags
from glowbridge.cli.terminal import reporting_errors

_SAMPLING = "Sampling"
_SEARCH = "Beam search"


def generate(
    folder: flags.BundlePath,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue or translate.")],
    max_tokens: Annotated[int | None, Option(metavar="N", help="64 by default.")] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="Sample, if above 0.", rich_help_panel=_SAMPLING)
    ] = None,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Sample the K likeliest.", rich_help_panel=_SAMPLING)
    ] = None,
    top_p: Annotated[
        float | None,
        Option(metavar="P", help="Sample the likeliest that sum to P.", rich_help_panel=_SAMPLING),
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="0 by default.", rich_help_panel=_SAMPLING)
    ] = None,
    beams: Annotated[
        int | None, Option(metavar="N", help="Keep N sequences.", rich_help_panel=_SEARCH)
    ] = None,
    length_penalty: Annotated[
        float | None,
        Option(metavar="X", help="Higher favours longer; 1 by default.", rich_help_panel=_SEARCH),
    ] = None,
) -> None:
    """Run a text bundle on a prompt, and print the new text. It is greedy by default."""
    output = sys.stdout

    def write(text: str) -> None:
        output.buffer.write(text.encode())
        output.flush()

    with reporting_errors():
        glowbridge.load(folder)._generate(
            prompt,
            write,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            beams=beams,
            length_penalty=length_penalty,
        )
    if output.isatty():
        write("\n")
