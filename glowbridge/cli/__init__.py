"""The command line. It only parses arguments and prints; `pipeline/` and `tools/` do the work."""

from glowbridge.cli.commands import app


def main() -> None:
    app(prog_name="glowbridge")
