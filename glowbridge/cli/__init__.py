"""The command line: argument parsing and printing, nothing else."""

from glowbridge.cli.commands import app


def main() -> None:
    app(prog_name="glowbridge")
