"""Sets up Jinja in the same way for every generated source file and page."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def template_environment(folder: Path, *, autoescape: bool = False) -> Environment:
    """Load templates from `folder`. An undefined variable is an error, and tags leave no lines."""
    return Environment(
        loader=FileSystemLoader(folder),
        autoescape=autoescape,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
