"""`python -m glowbridge`."""

from glowbridge.cli import main

main()
