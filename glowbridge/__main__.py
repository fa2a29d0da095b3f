"""Runs the command line, for `python -m glowbridge`."""

from glowbridge.cli import main

main()
